//! Opening a [`Runner`]: the one place that reads the process's environment and chooses a backend.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use run_agent_gate::provider;
use run_agent_runner::Context;
use run_agent_runner::turn::model;
use run_agent_sprite::workspace::Workspace;
use run_agent_store::Store;

use crate::backend::Backend;
use crate::backend::fake::Fake;
use crate::backend::fly::Fly;
use crate::component::Component;
use crate::{AgentDefinition, Environment, Error, Provider, ProviderDefinition, Result};

/// The backends that are built in.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, clap::ValueEnum, serde::Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum BackendKind {
    /// A Linux sandbox on this machine.
    #[default]
    Local,
    /// Fly Sprites, by SPRITES_API_TOKEN and SPRITES_BASE_URL.
    Fly,
    /// In memory. It runs nothing.
    Fake,
}

/// Runs turns, and keeps their history. Clones share everything, and any thread may use one.
#[derive(Clone)]
pub struct Runner {
    pub(crate) context: Context,
}

#[cfg(target_os = "linux")]
fn local_backend(store: &Arc<Store>) -> (Arc<dyn Backend>, Option<Arc<dyn Workspace>>) {
    let local = Arc::new(run_agent_local::Local::new(store.clone()));
    (local.clone(), Some(local))
}

#[cfg(not(target_os = "linux"))]
fn local_backend(_: &Arc<Store>) -> (Arc<dyn Backend>, Option<Arc<dyn Workspace>>) {
    (Arc::new(crate::unsupported::Unsupported), None)
}

impl Runner {
    /// `RUN_AGENT_HOME`, or `run-agent` in the XDG data folder.
    pub fn default_home() -> Result<PathBuf> {
        let environment = Environment::of_process();
        environment
            .path("RUN_AGENT_HOME")
            .or_else(|| {
                Some(
                    environment
                        .xdg("XDG_DATA_HOME", ".local/share")?
                        .join("run-agent"),
                )
            })
            .ok_or(Error::MissingVariable {
                variable: "RUN_AGENT_HOME",
                purpose: "a user with no home folder",
            })
    }

    /// Opens or makes the store in `home`, and reads the process's environment. The backend is the
    /// local one; off Linux, its turns are errors.
    pub fn open(home: &Path) -> Result<Self> {
        Self::open_with(home, Environment::of_process())
    }

    /// As [`Runner::open`], with keys, providers and toolchains from `environment` alone.
    pub fn open_with(home: &Path, environment: Environment) -> Result<Self> {
        let store = Arc::new(Store::open(home)?);
        let (backend, workspace) = local_backend(&store);
        Ok(Self {
            context: Context::new(store, environment, backend, workspace),
        })
    }

    /// Uses a built-in backend.
    pub fn with_kind(self, kind: BackendKind) -> Result<Self> {
        let (backend, workspace): (Arc<dyn Backend>, _) = match kind {
            #[cfg(target_os = "linux")]
            BackendKind::Local => local_backend(&self.context.store),
            #[cfg(not(target_os = "linux"))]
            BackendKind::Local => return Err(crate::unsupported::Unsupported::error()),
            BackendKind::Fly => (Arc::new(Fly::from_environment(self.environment())?), None),
            BackendKind::Fake => (Arc::new(Fake::default()), None),
        };
        Ok(Self {
            context: self.context.with_backend(backend, workspace),
        })
    }

    /// Uses a backend of your own.
    pub fn with_backend(self, backend: Arc<dyn Backend>) -> Self {
        Self {
            context: self.context.with_backend(backend, None),
        }
    }

    /// Uses another build of the component, or other limits on it.
    pub fn with_component(self, component: Component) -> Self {
        Self {
            context: self.context.with_component(component),
        }
    }

    /// Uses this API key for a provider, at `base_url` or else at the provider's own address,
    /// whatever the environment says.
    pub fn with_provider(mut self, provider: Provider, key: &str, base_url: Option<&str>) -> Self {
        self.context.environment = provider::with_key(
            self.context.environment,
            model::api(provider),
            key,
            base_url,
        );
        self
    }

    /// Defines a provider for [`Options::provider_name`](crate::Options::provider_name), or changes
    /// a built-in one.
    pub fn define_provider(mut self, name: &str, definition: ProviderDefinition) -> Result<Self> {
        self.context.providers.define(name, definition)?;
        Ok(self)
    }

    /// Defines an agent, which a request can then name.
    pub fn define_agent(mut self, name: &str, definition: AgentDefinition) -> Result<Self> {
        self.context.define_agent(name, definition)?;
        Ok(self)
    }

    /// Signs with this P-256 private key in PEM, and not with the store's own.
    pub fn with_signing_key(self, pem: &str) -> Result<Self> {
        Ok(Self {
            context: self.context.with_signing_key(pem)?,
        })
    }

    /// The variables in use.
    pub fn environment(&self) -> &Environment {
        &self.context.environment
    }

    /// The backend in use.
    pub fn backend(&self) -> Arc<dyn Backend> {
        self.context.backend.clone()
    }

    /// The component in use.
    pub fn component(&self) -> Result<Component> {
        self.context.component()
    }

    /// The store's folder.
    pub fn home(&self) -> &Path {
        self.context.home()
    }

    /// The signing key's public half, as PEM. The key is made on first use.
    pub fn public_key(&self) -> Result<String> {
        self.context.public_key()
    }

    /// For the emulator and the Temporal worker. It is no part of the API.
    #[doc(hidden)]
    pub fn context(&self) -> &Context {
        &self.context
    }
}
