//! The `artifact-store` import: the tool's effects on the store, the sprite and the approver.

use std::io::Read;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use run_agent_base::error::IoContext;
use run_agent_base::paths::PROJECT;
use run_agent_component::instance::{Imports, State};
use run_agent_component::wit::artifact_store;
use run_agent_component::wit::artifact_store::{Appended, CallRecord, StoreError};
use run_agent_component::wit::artifact_types::{Blob, Caller, Owner, Version};
use run_agent_sprite::workspace::SCRATCH;
use run_agent_sprite::{Contents, File};
use wasmtime::component::{HasSelf, Linker};

use super::ArtifactStore;
use crate::Context;
use crate::known_secrets::{SEARCHING, Secrets};

type Answer<T> = Result<T, StoreError>;

/// An agent's wish to read what another project or component published.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Consent {
    /// The id of the turn that asks.
    pub turn: String,
    /// The owner's project.
    pub project: String,
    /// The owner's component.
    pub component: String,
    /// The artifact; `None` for the list of the owner's artifacts.
    pub name: Option<String>,
    withdrawn: Arc<AtomicBool>,
}

impl Consent {
    /// Whether the turn has ended, so that no answer is wanted any more.
    pub fn is_withdrawn(&self) -> bool {
        self.withdrawn.load(Ordering::Relaxed)
    }
}

/// `None`: there is nobody to ask.
pub type Approver = Box<dyn Fn(&Consent) -> Option<bool> + Send>;

pub struct Effects {
    pub context: Context,
    pub approve: Approver,
    pub secrets: Secrets,
    pub storage_dir: PathBuf,
    /// Opened once the component has admitted it.
    pub store: Option<ArtifactStore>,
    pub sprite: String,
    /// Set when the agent has ended.
    pub closing: Arc<AtomicBool>,
    /// Where the sandbox shows the project's copy a second time.
    pub project_root: Option<PathBuf>,
}

impl Imports for Effects {
    fn link(linker: &mut Linker<State<Self>>) -> wasmtime::Result<()> {
        artifact_store::add_to_linker::<_, HasSelf<_>>(linker, |state| &mut state.imports)
    }
}

impl Effects {
    fn store(&self) -> Answer<&ArtifactStore> {
        self.store
            .as_ref()
            .ok_or_else(|| StoreError::Failed("the store is not open".into()))
    }

    fn refuse_secret(&self, content: impl Read) -> Answer<()> {
        let found = self.secrets.find(content).doing(SEARCHING)?;
        found.map_or(Ok(()), |name| Err(StoreError::HoldsSecret(name.into())))
    }

    /// The bytes that are searched are the bytes that are stored.
    fn keep(&self, content: impl Read, max_bytes: u64) -> Answer<Blob> {
        let store = self.store()?;
        let received = store
            .receive(content, max_bytes)?
            .ok_or(StoreError::TooLarge)?;
        self.refuse_secret(received.open()?)?;
        Ok(store.keep(received)?)
    }
}

impl artifact_store::Host for Effects {
    /// The turn tells its observer, once the store has opened too.
    fn mounted(&mut self, _: String) {}

    fn resolve(&mut self, path: String) -> Answer<String> {
        let resolved = self.context.workspace.resolve(&self.sprite, &path)?;
        // One file has one name, so that no pattern can be dodged through the second mount.
        let second_name = self
            .project_root
            .as_ref()
            .filter(|_| !Path::new(&resolved).starts_with(PROJECT));
        let in_project = second_name.and_then(|root| Path::new(&resolved).strip_prefix(root).ok());
        Ok(in_project.map_or_else(
            || resolved.clone(),
            |relative| format!("{PROJECT}/{}", relative.display()),
        ))
    }

    fn capture(&mut self, path: String, max_bytes: u64) -> Answer<Blob> {
        self.keep(
            self.context.workspace.open_resolved(&self.sprite, &path)?,
            max_bytes,
        )
    }

    fn put(&mut self, bytes: Vec<u8>) -> Answer<Blob> {
        self.keep(&bytes[..], u64::MAX)
    }

    fn append(
        &mut self,
        owner: Owner,
        name: String,
        expected: Option<u32>,
        blob: Blob,
    ) -> Answer<Appended> {
        self.refuse_secret(name.as_bytes())?;
        Ok(self.store()?.append(owner, name, expected, blob)?)
    }

    fn find(&mut self, owner: Owner, name: String, number: Option<u32>) -> Answer<Option<Version>> {
        Ok(self.store()?.find(&owner, &name, number)?)
    }

    fn newest(&mut self, owner: Owner) -> Answer<Vec<Version>> {
        Ok(self.store()?.newest(&owner)?)
    }

    fn load(&mut self, blob: Blob) -> Answer<Vec<u8>> {
        Ok(self.store()?.load(&blob)?)
    }

    fn hand_over(&mut self, version: Version) -> Answer<String> {
        let path = format!(
            "{SCRATCH}/artifacts/{}/{}",
            run_agent_base::id::Id::of(&version.blob.digest).short(),
            version.name
        );
        let contents = Contents::HostFile(self.store()?.checked_path(&version.blob)?);
        self.context.backend.write_files(
            &self.sprite,
            &[File {
                path: path.clone(),
                contents,
            }],
        )?;
        Ok(path)
    }

    fn approve(&mut self, caller: Caller, owner: Owner, name: Option<String>) -> Option<bool> {
        let consent = Consent {
            turn: caller.run,
            project: owner.project,
            component: owner.component,
            name,
            withdrawn: self.closing.clone(),
        };
        (self.approve)(&consent).filter(|_| !consent.is_withdrawn())
    }

    fn log(&mut self, mut record: CallRecord) -> Answer<()> {
        let Owner { project, component } = &mut record.owner;
        for text in [&mut record.action, project, component]
            .into_iter()
            .chain(&mut record.name)
        {
            *text = self.secrets.mask_name(text);
        }
        Ok(self.store()?.log(&record)?)
    }
}
