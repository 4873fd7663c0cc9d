//! The Artifact tool on the host: its store, and its MCP server. Its rules are the component's.

mod effects;
mod mcp;
mod server;
mod store;

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

pub use effects::Consent;
use effects::{Approver, Effects};
use run_agent_base::error::{Error, IoContext, Result};
use run_agent_base::files;
use run_agent_base::id::Id;
use run_agent_base::paths::PROJECT;
use run_agent_component::Component;
use run_agent_component::errors::OrTrap;
use run_agent_component::instance::Instance;
use run_agent_component::sprites::Sprites;
use run_agent_component::wit::artifact_tool::{Declaration, Definition, Reply, Scope};
use run_agent_component::wit::artifact_types::{Caller, Ledger, Owner};
use run_agent_project::Project;
use run_agent_sprite::Network;
pub(crate) use server::Server;
pub use store::ArtifactStore;
use wasmtime::component::ResourceAny;

use crate::Context;
use crate::known_secrets::Secrets;
use crate::turn::Variable;

const MAX_DECLARATION_BYTES: u64 = 1 << 20;

/// The run that the tool is mounted for.
pub(crate) struct Mount<'a> {
    pub declaration: &'a Path,
    pub run: &'a str,
    pub task: String,
    /// The reused sprite. A turn on a fresh one is a conversation of its own.
    pub conversation: Option<&'a str>,
    pub agent: &'a str,
    pub component: &'a str,
    pub project: Option<&'a Project>,
    /// No secret among them is published.
    pub variables: &'a [Variable],
    pub read_roots: &'a [PathBuf],
    pub host_roots: &'a [PathBuf],
}

/// The component's tool, in an instance of its own.
pub(crate) struct Mounted {
    instance: Instance<Effects>,
    tool: ResourceAny,
}

/// With its store's path resolved.
fn read_declaration(component: &Component, path: &Path) -> Result<Declaration> {
    let json =
        std::fs::File::open(path).and_then(|file| files::read_at_most(file, MAX_DECLARATION_BYTES));
    let json = json.map_err(|error| {
        Error::invalid("artifact-host", format!("`{}`: {error}", path.display()))
    })?;
    let Instance { store, exports } = component.pure()?;
    let declaration = exports
        .run_agent_turn_artifact_tool()
        .call_parse_declaration(store, &json)
        .or_trap()?;
    let declaration = declaration.map_err(|invalid| {
        Error::invalid(
            if invalid.field.is_empty() {
                "artifact-host"
            } else {
                &invalid.field
            },
            &invalid.problem,
        )
    })?;
    let resolved = files::resolve(Path::new(&declaration.storage_dir))
        .at("resolve", &declaration.storage_dir)?;
    let storage_dir = resolved
        .into_string()
        .map_err(|_| Error::invalid("storageDir", "it leads to a path that is not UTF-8"))?;
    Ok(Declaration {
        storage_dir,
        ..declaration
    })
}

impl ArtifactStore {
    /// Opens the store that an artifact host's declaration names.
    pub fn declared_in(declaration: &Path) -> Result<Self> {
        Self::open(Path::new(
            &read_declaration(&Component::embedded()?, declaration)?.storage_dir,
        ))
    }
}

impl Mounted {
    pub fn new(context: &Context, mount: &Mount, approve: Approver) -> Result<Self> {
        let component = context.component()?;
        let declaration = read_declaration(&component, mount.declaration)?;
        let texts = |paths: &[PathBuf]| {
            paths
                .iter()
                .map(|path| path.to_string_lossy().into())
                .collect::<Vec<String>>()
        };
        let project_root = mount.project.and_then(|project| project.root.clone());
        let is_local = context.capabilities.network == Network::Gateway;
        let scope = Scope {
            caller: Caller {
                run: mount.run.into(),
                task: mount.task.clone(),
                conversation: mount.conversation.unwrap_or(mount.run).into(),
                agent: mount.agent.into(),
            },
            owner: Owner {
                project: texts(project_root.as_slice()).concat(),
                component: mount.component.into(),
            },
            root: mount.project.map(|_| PROJECT.into()),
            extra_roots: if is_local {
                texts(mount.read_roots)
            } else {
                Vec::new()
            },
            // Local sprites lie in the store, and `gc` empties these folders.
            host_roots: [
                texts(mount.host_roots),
                texts(&["sprites", "idle", "cache", "packs"].map(|name| context.store.path(name))),
            ]
            .concat(),
        };
        let storage_dir = PathBuf::from(&declaration.storage_dir);
        let effects = Effects {
            context: context.clone(),
            approve,
            secrets: Secrets::new(&context.environment, mount.variables),
            storage_dir,
            store: None,
            sprite: String::new(),
            closing: Arc::default(),
            project_root: project_root.filter(|_| is_local),
        };
        let mut instance = component.instantiate(Sprites::new(None), effects)?;
        let tool = instance
            .exports
            .run_agent_turn_artifact_tool()
            .tool()
            .call_mount(&mut instance.store, &declaration, &scope)
            .or_trap()??;
        let effects = &mut instance.store.data_mut().imports;
        effects.store = Some(ArtifactStore::open(&effects.storage_dir)?);
        Ok(Self { instance, tool })
    }

    /// Returns the flag to set when the agent has ended.
    fn serve_sprite(&mut self, sprite: &str) -> Arc<AtomicBool> {
        let effects = &mut self.instance.store.data_mut().imports;
        effects.sprite = sprite.into();
        effects.closing.clone()
    }

    pub fn blob_path(&self, id: Id) -> PathBuf {
        self.instance
            .store
            .data()
            .imports
            .store
            .as_ref()
            .expect("a mounted tool's store is open")
            .blob_path(id)
    }

    pub fn grant_read_root(&mut self, root: &Path) -> Result<()> {
        let Instance { store, exports } = &mut self.instance;
        Ok(exports
            .run_agent_turn_artifact_tool()
            .tool()
            .call_grant_read_root(store, self.tool, &root.to_string_lossy())
            .or_trap()??)
    }

    fn definition(&mut self) -> Result<Definition> {
        let Instance { store, exports } = &mut self.instance;
        exports
            .run_agent_turn_artifact_tool()
            .tool()
            .call_definition(store, self.tool)
            .or_trap()
    }

    fn call(&mut self, arguments: &str, current_dir: &str) -> Result<Reply> {
        let Instance { store, exports } = &mut self.instance;
        exports
            .run_agent_turn_artifact_tool()
            .tool()
            .call_call(store, self.tool, arguments, current_dir)
            .or_trap()
    }

    fn ledger(&mut self) -> Result<Ledger> {
        let Instance { store, exports } = &mut self.instance;
        exports
            .run_agent_turn_artifact_tool()
            .tool()
            .call_ledger(store, self.tool)
            .or_trap()
    }
}
