//! The host's side of the network: its HTTP client, and the gate through which a sandbox reaches a
//! model or an allowed host. It knows nothing of backends.

pub mod egress;
pub mod gate;
pub mod gateway;
pub mod provider;
mod proxy;

use std::sync::LazyLock;
use std::time::Duration;

use reqwest::Url;
use run_agent_base::error::{Error, Result};
use tokio::runtime::Runtime;

pub const SPRITES_TOKENS: [&str; 3] = ["SPRITES_API_TOKEN", "SPRITE_TOKEN", "SPRITES_TOKEN"];

/// Started on first use, so that a turn with no network pays nothing.
pub static RUNTIME: LazyLock<Runtime> = LazyLock::new(|| {
    tokio::runtime::Builder::new_multi_thread()
        .worker_threads(2)
        .enable_all()
        .build()
        .expect("two threads can be started")
});

pub fn block_on<T>(future: impl Future<Output = T>) -> T {
    RUNTIME.block_on(future)
}

/// `setting` names where the URL came from. The error never shows it, since it may hold a password.
pub fn base_url(setting: &str, text: &str) -> Result<Url> {
    let url = Url::parse(text)
        .ok()
        .filter(|url| ["http", "https"].contains(&url.scheme()));
    url.ok_or_else(|| Error::invalid(setting, "it is not an http or https URL"))
}

pub fn install_tls() {
    #[allow(
        deprecated,
        reason = "the other provider, which adds post-quantum key exchange, is a large C build"
    )]
    let _ = rustls::crypto::ring::default_provider().install_default();
}

/// A client for one server. It follows no redirect, so a key goes nowhere else.
pub fn client(base: &Url) -> Result<reqwest::Client> {
    install_tls();
    let mut builder = reqwest::Client::builder()
        .redirect(reqwest::redirect::Policy::none())
        .connect_timeout(Duration::from_secs(20));
    if base.scheme() == "http" {
        // Loading the system's certificates takes longer than a warm turn.
        builder = builder.tls_certs_only([]);
    }
    if base.host_str().is_some_and(egress::is_loopback_name) {
        builder = builder.no_proxy();
    }
    builder.build().map_err(|error| Error::Service {
        service: "the network",
        problem: describe(error),
    })
}

/// The error and its causes, without the URL.
pub fn describe(error: reqwest::Error) -> String {
    format!("{:#}", anyhow::Error::new(error.without_url()))
}

/// A whole reply, within limits.
pub async fn body(
    mut response: reqwest::Response,
    max_bytes: usize,
    limit: Duration,
) -> Result<Vec<u8>, String> {
    let read = async {
        let mut bytes = Vec::new();
        while let Some(chunk) = response.chunk().await.map_err(describe)? {
            bytes.extend_from_slice(&chunk);
            if bytes.len() > max_bytes {
                return Err("the reply is too large".into());
            }
        }
        Ok(bytes)
    };
    tokio::time::timeout(limit, read)
        .await
        .unwrap_or_else(|_| Err("the reply did not end in time".into()))
}
