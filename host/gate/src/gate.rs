//! A sandbox's one way out: a socket in its network namespace, served by the host. A request for
//! another host goes to the proxy, and any other to the model gateway.

use std::net::TcpListener;
use std::os::unix::net::UnixStream;
use std::sync::{Arc, Mutex};

use hyper::header::HeaderMap;
use hyper::service::service_fn;
use hyper::{Request, StatusCode};
use hyper_util::rt::TokioIo;
use run_agent_base::lock;
use run_agent_base::paths::GATEWAY_ADDRESS;
use tokio::sync::Semaphore;
use tokio_util::sync::{CancellationToken, DropGuard};

use super::egress::Policy;
use super::gateway::{self, Gateway};
use super::proxy::Proxy;
pub use super::proxy::Seen;

const MAX_CONNECTIONS: usize = 256;

/// Makes a TCP socket in the sandbox's network.
pub type SocketSource = Arc<dyn Fn() -> Option<std::os::fd::OwnedFd> + Send + Sync>;

/// Tasks that end when their sandbox does.
#[derive(Clone)]
pub struct Tasks(CancellationToken);

impl Tasks {
    pub fn spawn(&self, task: impl Future<Output: Send + 'static> + Send + 'static) {
        super::RUNTIME.spawn(self.0.clone().run_until_cancelled_owned(task));
    }
}

#[derive(Clone)]
pub struct Gate {
    proxy: Arc<Proxy>,
}

impl Gate {
    pub fn new(policy: Policy) -> Self {
        Self {
            proxy: Arc::new(Proxy {
                policy: Mutex::new(policy),
                seen: Mutex::default(),
            }),
        }
    }

    /// Applies to new connections.
    pub fn set_policy(&self, policy: Policy) {
        *lock(&self.proxy.policy) = policy;
    }

    pub fn seen(&self) -> Seen {
        lock(&self.proxy.seen).clone()
    }

    pub fn url() -> String {
        format!("http://{GATEWAY_ADDRESS}")
    }

    /// The variables that send a sandbox's programs to the proxy.
    pub fn env(&self) -> Vec<(String, String)> {
        let direct = [
            lock(&self.proxy.policy).own_loopback_names().join(","),
            GATEWAY_ADDRESS.ip().to_string(),
        ]
        .join(",");
        let settings = [
            ("http_proxy", Self::url()),
            ("https_proxy", Self::url()),
            ("no_proxy", direct.trim_start_matches(',').into()),
        ];
        let both_cases = settings
            .into_iter()
            .flat_map(|(name, value)| [(name.to_uppercase(), value.clone()), (name.into(), value)]);
        // A tool's own check for updates would show as a refusal in every turn.
        let switches = [
            ("NODE_USE_ENV_PROXY", "1"),
            ("npm_config_update_notifier", "false"),
            ("PIP_DISABLE_PIP_VERSION_CHECK", "1"),
        ];
        both_cases
            .chain(switches.map(|(name, value)| (name.into(), value.into())))
            .chain(self.own_settings())
            .collect()
    }

    /// For the programs that do not read the usual variables. Java announces these each time that
    /// it starts, so they are set only if some host can be reached.
    fn own_settings(&self) -> Vec<(String, String)> {
        let policy = lock(&self.proxy.policy);
        if policy.allowed.is_empty() {
            return Vec::new();
        }
        let (host, port) = (GATEWAY_ADDRESS.ip(), GATEWAY_ADDRESS.port());
        let proxies = ["http", "https"]
            .map(|scheme| format!("-D{scheme}.proxyHost={host} -D{scheme}.proxyPort={port}"));
        // Maven 3.9 and 4 must be told to heed those.
        let maven = "-Daether.connector.http.useSystemProperties=true \
                     -Daether.transport.apache.useSystemProperties=true";
        // Java passes the proxy by for every loopback name, unless this list is empty.
        let loopback = if policy.allows_loopback() {
            " -Dhttp.nonProxyHosts="
        } else {
            ""
        };
        vec![
            (
                "JAVA_TOOL_OPTIONS".into(),
                format!("{} {maven}{loopback}", proxies.join(" ")),
            ),
            ("YARN_HTTP_PROXY".into(), Self::url()),
            ("YARN_HTTPS_PROXY".into(), Self::url()),
        ]
    }

    /// Serves the sandbox's connections to `GATEWAY_ADDRESS`, which arrive at `listener`, until the
    /// guard is dropped. Without a gateway, no model can be reached.
    pub fn serve(
        &self,
        listener: TcpListener,
        new_socket: SocketSource,
        gateway: Option<Arc<Gateway>>,
    ) -> DropGuard {
        let (tasks, proxy) = (Tasks(CancellationToken::new()), self.proxy.clone());
        tasks.spawn(accept(listener, new_socket, proxy, gateway, tasks.clone()));
        tasks.0.drop_guard()
    }
}

async fn accept(
    listener: TcpListener,
    new_socket: SocketSource,
    proxy: Arc<Proxy>,
    gateway: Option<Arc<Gateway>>,
    tasks: Tasks,
) -> std::io::Result<()> {
    listener.set_nonblocking(true)?;
    let listener = tokio::net::TcpListener::from_std(listener)?;
    let places = Arc::new(Semaphore::new(MAX_CONNECTIONS));
    loop {
        let place = places
            .clone()
            .acquire_owned()
            .await
            .expect("the semaphore is never closed");
        let Ok((stream, _)) = listener.accept().await else {
            // Out of descriptors, most likely.
            tokio::time::sleep(std::time::Duration::from_millis(50)).await;
            continue;
        };
        let _ = stream.set_nodelay(true);
        let (proxy, gateway, inner, new_socket) = (
            proxy.clone(),
            gateway.clone(),
            tasks.clone(),
            new_socket.clone(),
        );
        let service = service_fn(move |request: Request<_>| {
            let (proxy, gateway, tasks, new_socket) = (
                proxy.clone(),
                gateway.clone(),
                inner.clone(),
                new_socket.clone(),
            );
            async move {
                let elsewhere = request
                    .uri()
                    .authority()
                    .is_some_and(|authority| *authority != *GATEWAY_ADDRESS.to_string());
                let response = match gateway {
                    _ if elsewhere => proxy.handle(request, new_socket, &tasks).await,
                    Some(gateway) => gateway.handle(request, &tasks).await,
                    None => Err(gateway::refusal(
                        StatusCode::FORBIDDEN,
                        "this command has no model gateway",
                    )),
                };
                Ok::<_, !>(response.unwrap_or_else(|refusal| refusal))
            }
        });
        // The place is the socket's, so that a tunnel keeps it.
        let stream = tokio_util::io::InspectReader::new(stream, move |_: &[u8]| {
            let _held = &place;
        });
        tasks.spawn(
            hyper::server::conn::http1::Builder::new()
                .serve_connection(TokioIo::new(stream), service)
                .with_upgrades(),
        );
    }
}

/// Drops the headers that are about one connection and not about the message.
pub fn without_hop_headers(mut headers: HeaderMap) -> HeaderMap {
    for name in [
        "connection",
        "keep-alive",
        "proxy-connection",
        "proxy-authorization",
        "te",
        "trailer",
        "transfer-encoding",
        "upgrade",
        "expect",
    ] {
        headers.remove(name);
    }
    headers
}

/// Serves a gateway alone, on connections that the host has made into a sprite. Dropping it ends
/// them.
pub struct Connections {
    gateway: Arc<Gateway>,
    tasks: Tasks,
    places: Arc<Semaphore>,
    _serving: DropGuard,
}

impl Connections {
    pub fn new(gateway: Arc<Gateway>) -> Self {
        let token = CancellationToken::new();
        Self {
            gateway,
            tasks: Tasks(token.clone()),
            places: Arc::new(Semaphore::new(MAX_CONNECTIONS)),
            _serving: token.drop_guard(),
        }
    }

    /// Returns false for one that is past the most at once, which is closed.
    pub fn serve(&self, stream: UnixStream) -> bool {
        let Ok(place) = self.places.clone().try_acquire_owned() else {
            return false;
        };
        let (gateway, tasks) = (self.gateway.clone(), self.tasks.clone());
        let service = service_fn(move |request| {
            let (gateway, tasks) = (gateway.clone(), tasks.clone());
            async move {
                Ok::<_, !>(
                    gateway
                        .handle(request, &tasks)
                        .await
                        .unwrap_or_else(|refusal| refusal),
                )
            }
        });
        self.tasks.spawn(async move {
            let _held = place;
            stream.set_nonblocking(true)?;
            let stream = TokioIo::new(tokio::net::UnixStream::from_std(stream)?);
            let served =
                hyper::server::conn::http1::Builder::new().serve_connection(stream, service);
            served.await.map_err(std::io::Error::other)
        });
        true
    }
}
