//! What every job of a runner works with, and the way to each job.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::{Arc, OnceLock};

use run_agent_base::environment::Environment;
use run_agent_base::error::{Error, Result};
use run_agent_component::Component;
use run_agent_component::wit::turns::AcpAgent;
use run_agent_gate::provider::Providers;
use run_agent_sprite::scripted::Scripted;
use run_agent_sprite::workspace::{Inert, Workspace};
use run_agent_sprite::{Backend, Capabilities, Network};
use run_agent_store::Store;

use crate::apply::Applier;
use crate::audit::Auditor;
use crate::doctor::Doctor;
use crate::gc::Collector;
use crate::history::History;
use crate::history::queries::Queries;
use crate::receipt::key::{self, Signer};
use crate::receipt::verify::Receipts;
use crate::repair::Repairs;
use crate::rollback::Rollbacks;
use crate::sprites::Sprites;
use crate::sprites::named::NamedSprites;
use crate::turn::salvage::Salvage;
use crate::turn::{AgentDefinition, Turns};

/// A store, a backend and the component. Clones share everything.
#[derive(Clone)]
pub struct Context {
    pub store: Arc<Store>,
    pub environment: Environment,
    pub backend: Arc<dyn Backend>,
    pub workspace: Arc<dyn Workspace>,
    pub capabilities: Capabilities,
    pub providers: Providers,
    /// Those that the user has defined, by name.
    pub(crate) agents: BTreeMap<String, AcpAgent>,
    component: Option<Component>,
    signer: Arc<OnceLock<Arc<Signer>>>,
}

impl Context {
    /// `workspace` is the backend's own, if it does that better than scripts can.
    pub fn new(
        store: Arc<Store>,
        environment: Environment,
        backend: Arc<dyn Backend>,
        workspace: Option<Arc<dyn Workspace>>,
    ) -> Self {
        let capabilities = backend.capabilities();
        let workspace = workspace.unwrap_or_else(|| match capabilities.network {
            Network::Absent => Arc::new(Inert {
                backend: backend.clone(),
                store: store.clone(),
            }),
            _ => Arc::new(Scripted {
                backend: backend.clone(),
                store: store.clone(),
            }),
        });
        Self {
            store,
            environment,
            backend,
            workspace,
            capabilities,
            providers: Providers::default(),
            agents: BTreeMap::new(),
            component: None,
            signer: Arc::default(),
        }
    }

    pub fn with_backend(
        self,
        backend: Arc<dyn Backend>,
        workspace: Option<Arc<dyn Workspace>>,
    ) -> Self {
        Self {
            providers: self.providers,
            agents: self.agents,
            component: self.component,
            signer: self.signer,
            ..Self::new(self.store, self.environment, backend, workspace)
        }
    }

    pub fn with_signing_key(self, pem: &str) -> Result<Self> {
        let signer = Signer::parse(pem).ok_or_else(|| {
            Error::invalid(
                "signing key",
                "it is not an unencrypted P-256 private key in PEM",
            )
        })?;
        Ok(Self {
            environment: self.environment.with(key::SUPPLIED, pem),
            signer: Arc::new(Arc::new(signer).into()),
            ..self
        })
    }

    pub fn define_agent(&mut self, name: &str, definition: AgentDefinition) -> Result<()> {
        self.agents
            .insert(name.into(), definition.for_component(name)?);
        Ok(())
    }

    pub fn history(&self) -> History<'_> {
        History::of(&self.store)
    }

    /// Uses another build of the component, or other limits on it.
    pub fn with_component(self, component: Component) -> Self {
        Self {
            component: Some(component),
            ..self
        }
    }

    /// The component in use.
    pub fn component(&self) -> Result<Component> {
        self.component.clone().map_or_else(Component::embedded, Ok)
    }

    /// The store's folder.
    pub fn home(&self) -> &Path {
        self.store.home()
    }

    pub(crate) fn signer(&self) -> Result<Arc<Signer>> {
        if let Some(signer) = self.signer.get() {
            return Ok(signer.clone());
        }
        let signer = Arc::new(Signer::load_or_make(self.home(), &self.environment)?);
        Ok(self.signer.get_or_init(|| signer).clone())
    }

    /// The signing key's public half, as PEM. The key is made on first use.
    pub fn public_key(&self) -> Result<String> {
        Ok(self.signer()?.public_key().to_pem())
    }
}

/// The jobs.
impl Context {
    pub fn turns(&self) -> Turns<'_> {
        Turns { context: self }
    }

    pub fn salvage(&self) -> Salvage<'_> {
        Salvage { context: self }
    }

    pub fn queries(&self) -> Queries<'_> {
        Queries { context: self }
    }

    pub fn sprites(&self) -> Sprites<'_> {
        Sprites { context: self }
    }

    pub fn named_sprites(&self) -> NamedSprites<'_> {
        NamedSprites { context: self }
    }

    pub fn receipts(&self) -> Receipts<'_> {
        Receipts { context: self }
    }

    pub fn applier(&self) -> Applier<'_> {
        Applier { context: self }
    }

    pub fn rollbacks(&self) -> Rollbacks<'_> {
        Rollbacks { context: self }
    }

    pub fn repairs(&self) -> Repairs<'_> {
        Repairs { context: self }
    }

    pub(crate) fn auditor(&self) -> Auditor<'_> {
        Auditor { context: self }
    }

    pub fn doctor(&self) -> Doctor<'_> {
        Doctor { context: self }
    }

    pub fn collector(&self) -> Collector<'_> {
        Collector { context: self }
    }
}
