//! The Sprites API over the local backend, for offline development. Commands really run, each in a
//! sandbox of its own.
#![cfg(target_os = "linux")]

mod checkpoints;
mod exec;
mod fs;
mod misbehave;
mod proxy;
mod session;
mod sprites;

use std::collections::HashMap;
use std::net::TcpListener;
use std::os::fd::OwnedFd;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use axum::extract::{DefaultBodyLimit, Request, State};
use axum::http::StatusCode;
use axum::middleware::{self, Next};
use axum::response::{IntoResponse, Response};
use axum::routing::{delete, get, post, put};
use axum::serve::ListenerExt;
use axum::{Json, Router};
pub use misbehave::Misbehaviour;
use misbehave::Misbehaviours;
use run_agent_base::error::{IoContext, Result};
use run_agent_base::id::Id;
use run_agent_base::{environment, lock};
use run_agent_local::Local;
use run_agent_local::layout::SYSTEM_PATH;
use run_agent_runner::history::History;
use run_agent_runner::turn::confine::Confinement;
use run_agent_runner::turn::{Options, confine};
use run_agent_runner::{Context, gc};
use run_agent_sprite::BackendError;
use run_agent_store::Store;
use serde_json::{Value, json};
use session::Session;
use tokio_util::sync::DropGuard;

type Shared = State<Arc<Emulator>>;
type Reply<T = Response> = Result<T, Refusal>;

struct Emulator {
    store: Arc<Store>,
    local: Local,
    confinement: Confinement,
    token: Id,
    misbehaviours: Misbehaviours,
    gates: Mutex<HashMap<String, run_agent_gate::gate::Gate>>,
    /// Each keeps a sprite's gate served, for all of its commands.
    serving: Mutex<HashMap<String, DropGuard>>,
    sessions: Mutex<Vec<Arc<Session>>>,
}

impl Emulator {
    fn history(&self) -> History<'_> {
        History::of(&self.store)
    }

    /// A TCP socket in the sprite's network, which any running command of its can give. If none is
    /// running, nothing listens there.
    fn new_socket(&self, sprite: &str) -> Option<OwnedFd> {
        let sessions = lock(&self.sessions).clone();
        let mut running = sessions.iter().filter(|session| session.sprite == sprite);
        running.find_map(|session| (session.running.new_socket)())
    }
}

/// An error reply.
struct Refusal(StatusCode, Value);

impl Refusal {
    fn new(status: StatusCode, message: impl ToString) -> Self {
        Self(status, json!({ "error": message.to_string() }))
    }
}

impl From<BackendError> for Refusal {
    fn from(error: BackendError) -> Self {
        match error {
            BackendError::NoSuchSprite => Self::new(StatusCode::NOT_FOUND, "sprite not found"),
            error => Self::new(StatusCode::INTERNAL_SERVER_ERROR, error),
        }
    }
}

impl From<run_agent_base::error::Error> for Refusal {
    fn from(error: run_agent_base::error::Error) -> Self {
        BackendError::from(error).into()
    }
}

impl IntoResponse for Refusal {
    fn into_response(self) -> Response {
        (self.0, Json(self.1)).into_response()
    }
}

/// Runs work that blocks.
async fn blocking<T: Send + 'static>(
    emulator: &Arc<Emulator>,
    work: impl FnOnce(&Emulator) -> Reply<T> + Send + 'static,
) -> Reply<T> {
    let emulator = emulator.clone();
    tokio::task::spawn_blocking(move || work(&emulator))
        .await
        .map_err(|error| Refusal::new(StatusCode::INTERNAL_SERVER_ERROR, error))?
}

/// Serves for ever. The sprites are kept in a store of their own, inside the runner's.
pub fn serve(
    runner: &Context,
    listener: TcpListener,
    token: &str,
    misbehaviours: &[Misbehaviour],
) -> Result<()> {
    let mut runner = runner
        .clone()
        .with_backend(Arc::new(Local::new(runner.store.clone())), None);
    // A sprite has the system's programs, whatever else the emulator has on its own PATH.
    let mut path = runner
        .environment
        .get("PATH")
        .unwrap_or_default()
        .to_owned();
    path.push(format!(":{SYSTEM_PATH}"));
    runner.environment = runner.environment.with("PATH", path);
    let mut homes = (1..).map(|number| format!("emulator-{number}"));
    let (name, _lock) = homes
        .find_map(|name| {
            runner
                .store
                .try_lock(&name)
                .map(|lock| lock.map(|lock| (name, lock)))
                .transpose()
        })
        .expect("the names never end")?;
    let store = Arc::new(Store::open(&runner.store.path(name))?);
    gc::collect_content(&store, environment::unix_seconds(), Duration::ZERO)?;
    let emulator = Arc::new(Emulator {
        confinement: Confinement::new(
            &runner,
            &mut runner.component()?.pure()?,
            &Options::default(),
            &confine::installed_agents(&runner.environment),
            None,
        )?,
        local: Local::like_machines(store.clone()),
        store,
        token: Id::of(format!("Bearer {token}")),
        misbehaviours: Misbehaviours::new(misbehaviours),
        gates: Mutex::default(),
        serving: Mutex::default(),
        sessions: Mutex::default(),
    });
    let of_sprite = Router::new()
        .route("/", get(sprites::get).delete(sprites::destroy))
        .route(
            "/policy/network",
            get(sprites::policy).post(sprites::set_policy),
        )
        .route("/checkpoint", post(checkpoints::create))
        .route("/checkpoints", get(checkpoints::list))
        .route("/checkpoints/{id}", get(checkpoints::get))
        .route("/checkpoints/{id}/restore", post(checkpoints::restore))
        .route("/exec", get(exec::start_or_list).post(exec::over_http))
        .route("/exec/{id}", get(exec::attach))
        .route("/exec/{id}/kill", post(exec::kill))
        .route("/proxy", get(proxy::open))
        .route("/fs/read", get(fs::read))
        .route("/fs/write", put(fs::write))
        .route("/fs/list", get(fs::list))
        .route("/fs/delete", delete(fs::delete))
        .route("/fs/rename", post(fs::rename))
        .route("/fs/copy", post(fs::copy))
        .route("/fs/chmod", post(fs::chmod));
    let router = Router::new()
        .route("/v1/sprites", get(sprites::list).post(sprites::create))
        .nest("/v1/sprites/{name}", of_sprite)
        .layer(DefaultBodyLimit::max(64 << 20))
        .layer(middleware::from_fn_with_state(emulator.clone(), admit))
        .with_state(emulator);
    let serving = async {
        listener.set_nonblocking(true)?;
        axum::serve(
            tokio::net::TcpListener::from_std(listener)?
                .tap_io(|stream| drop(stream.set_nodelay(true))),
            router,
        )
        .await
    };
    run_agent_gate::block_on(serving).doing("serve")
}

async fn admit(State(emulator): Shared, request: Request, next: Next) -> Reply {
    // Hashes are compared, so that the time taken tells nothing of the token.
    if request.headers().get("authorization").map(Id::of) != Some(emulator.token) {
        return Err(Refusal::new(
            StatusCode::UNAUTHORIZED,
            "authentication failed",
        ));
    }
    emulator.misbehaviours.admit(request.uri().path())?;
    let mut response = next.run(request).await;
    response.headers_mut().insert(
        "sprite-version",
        "v0.0.1-rc30".parse().expect("a valid header"),
    );
    Ok(response)
}

/// Empty if the body is not JSON, or has no such text.
fn text_field(body: &[u8], name: &str) -> String {
    serde_json::from_slice::<Value>(body).unwrap_or_default()[name]
        .as_str()
        .unwrap_or_default()
        .to_owned()
}

fn timestamp(time: std::time::SystemTime) -> String {
    humantime::format_rfc3339_seconds(time).to_string()
}

fn timestamp_of(unix_seconds: i64) -> String {
    timestamp(std::time::UNIX_EPOCH + Duration::from_secs(unix_seconds.clamp(0, 1 << 37) as u64))
}

/// A 200 reply of JSON lines.
fn events(lines: impl futures_util::Stream<Item = Value> + Send + 'static) -> Response {
    let stamped = futures_util::StreamExt::map(lines, |mut line| {
        line["time"] = timestamp(std::time::SystemTime::now()).into();
        Ok::<_, !>(format!("{line}\n"))
    });
    (
        [("content-type", "application/x-ndjson")],
        axum::body::Body::from_stream(stamped),
    )
        .into_response()
}
