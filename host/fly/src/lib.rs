//! Fly Sprites, or a server with their API. Its methods block, and must not be called from async
//! code.

mod api;
mod checkpoints;
pub mod exec;
mod files;
mod proxy;

use std::io::Read;
use std::os::unix::net::UnixStream;
use std::sync::Arc;

use api::{Api, Failure, LONG, SHORT};
use futures_util::{StreamExt, TryStreamExt, stream};
use reqwest::{Method, Url};
use run_agent_base::environment::Environment;
use run_agent_base::error::{Error, Result};
use run_agent_gate::block_on;
use run_agent_sprite::{
    Backend, BackendError, BackendResult, Capabilities, Checkpoint, Command, File, Network,
    NetworkRule, Process,
};
use serde::{Deserialize, Serialize};
use serde_json::json;

const FLY: &str = "https://api.sprites.dev/";
const PARALLEL_WRITES: usize = 32;

/// The Sprites client.
pub struct Fly {
    api: Arc<Api>,
    base: Url,
}

#[derive(Serialize, Deserialize)]
struct Policy {
    rules: Option<Vec<NetworkRule>>,
}

impl Fly {
    /// A client for the server at `base_url`.
    pub fn new(base_url: &str, token: &str) -> Result<Self> {
        let base = run_agent_gate::base_url("SPRITES_BASE_URL", base_url)?;
        Ok(Self {
            api: Arc::new(Api::new(base.clone(), token.into())?),
            base,
        })
    }

    /// A client by `SPRITES_API_TOKEN` and `SPRITES_BASE_URL`, or by the Sprites CLI's own names.
    pub fn from_env() -> Result<Self> {
        Self::from_environment(&Environment::of_process())
    }

    /// As [`Fly::from_env`], by other variables than the process's.
    pub fn from_environment(environment: &Environment) -> Result<Self> {
        let token = environment
            .variable(&run_agent_gate::SPRITES_TOKENS)
            .ok_or(Error::MissingVariable {
                variable: "SPRITES_API_TOKEN",
                purpose: "the fly backend",
            })?;
        Self::new(
            &environment
                .variable(&["SPRITES_BASE_URL", "SPRITES_API_URL"])
                .unwrap_or_else(|| FLY.into()),
            &token,
        )
    }
}

/// Whether nobody else can have chosen this name.
fn ends_at_random(name: &str) -> bool {
    name.rsplit_once('-').is_some_and(|(_, suffix)| {
        suffix.len() == 12 && suffix.bytes().all(|byte| byte.is_ascii_hexdigit())
    })
}

impl Backend for Fly {
    fn capabilities(&self) -> Capabilities {
        // Only Fly's own service is known to give Fly's isolation.
        let builder = if self.base.as_str() == FLY {
            "urn:run-agent:builder:fly"
        } else {
            "urn:run-agent:builder:fly-compatible"
        };
        let scope = format!(
            "fly {}{}",
            self.base.origin().ascii_serialization(),
            self.base.path()
        );
        let mut capabilities = Capabilities::new("fly", builder);
        (capabilities.scope, capabilities.lossy, capabilities.network) =
            (scope, true, Network::Policy);
        capabilities.connects = true;
        capabilities
    }

    fn create(&self, name: &str, _: Option<&str>) -> BackendResult<()> {
        let api = &self.api;
        let mut may_be_ours = false;
        block_on(api.retry(None, async || {
            match api
                .send(
                    api.request(Method::POST, &[])
                        .json(&json!({ "name": name })),
                    LONG,
                )
                .await
            {
                Err(Failure::Status { status, text, .. })
                    if status == 409 || (status == 400 && text.contains("already exists")) =>
                {
                    Ok(if may_be_ours && ends_at_random(name) {
                        Ok(())
                    } else {
                        Err(BackendError::NameTaken)
                    })
                }
                Err(failure) => {
                    may_be_ours |= failure.is_uncertain();
                    Err(failure)
                }
                Ok(_) => Ok(Ok(())),
            }
        }))?
    }

    fn checkpoint(&self, sprite: &str, comment: &str) -> BackendResult<String> {
        block_on(checkpoints::create(&self.api, sprite, comment))
    }

    fn exec(&self, sprite: &str, command: &Command) -> BackendResult<Box<dyn Process>> {
        Ok(Box::new(block_on(exec::RemoteProcess::start(
            self.api.clone(),
            sprite,
            command,
        ))?))
    }

    fn restore(&self, sprite: &str, checkpoint: &Checkpoint) -> BackendResult<String> {
        block_on(checkpoints::restore(&self.api, sprite, checkpoint))
    }

    fn destroy(&self, sprite: &str) -> BackendResult<()> {
        let api = &self.api;
        let destroyed = block_on(api.retry(Some(sprite), async || {
            api.send(api.request(Method::DELETE, &[sprite]), LONG).await
        }));
        api.forget(sprite);
        match destroyed {
            Ok(_) | Err(BackendError::NoSuchSprite) => Ok(()),
            Err(error) => Err(error),
        }
    }

    fn write_files(&self, sprite: &str, files: &[File]) -> BackendResult<()> {
        block_on(
            stream::iter(files)
                .map(Ok)
                .try_for_each_concurrent(PARALLEL_WRITES, |file| {
                    files::write(&self.api, sprite, file)
                }),
        )
    }

    fn read_file(&self, sprite: &str, path: &str) -> BackendResult<Box<dyn Read + Send>> {
        Ok(Box::new(block_on(files::Download::start(
            self.api.clone(),
            sprite,
            path,
        ))?))
    }

    fn list(&self) -> BackendResult<Vec<String>> {
        block_on(self.api.list(""))
    }

    fn connect(&self, sprite: &str, port: u16) -> BackendResult<UnixStream> {
        block_on(proxy::connect(&self.api, sprite, port))
    }

    fn network_policy(&self, sprite: &str) -> BackendResult<Vec<NetworkRule>> {
        Ok(
            block_on(self.api.get::<Policy>(&[sprite, "policy", "network"], &[]))?
                .rules
                .unwrap_or_default(),
        )
    }

    fn set_network_policy(&self, sprite: &str, rules: &[NetworkRule]) -> BackendResult<()> {
        let (api, policy) = (
            &self.api,
            Policy {
                rules: Some(rules.into()),
            },
        );
        let set = async || {
            api.send(
                api.request(Method::POST, &[sprite, "policy", "network"])
                    .json(&policy),
                SHORT,
            )
            .await
        };
        block_on(api.retry(Some(sprite), set)).map(drop)
    }
}
