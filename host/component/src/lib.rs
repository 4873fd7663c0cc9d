//! Loading the WASI component that makes every decision, its limits, and typed calls of its
//! exports. It supplies the `sprites` import over any backend, and knows nothing of what the other
//! imports do.

mod config;
pub mod conformance;
pub mod errors;
pub mod instance;
mod precompiled;
mod receipts;
pub mod sprites;
pub mod wit;

use std::any::{Any, TypeId};
use std::collections::HashMap;
use std::path::Path;
use std::sync::{Arc, Mutex};
use std::time::{Duration, SystemTime};

use errors::OrTrap;
use instance::{Clock, Instance};
use run_agent_base::error::{Error, IoContext, Result};
use run_agent_base::id::Id;
use run_agent_sprite::Backend;
use sprites::Sprites;
use wasmtime::{Engine, PoolingAllocationConfig};
use wit::receipts::{Policy, Receipt, Verdict};
use wit::records::{Entry, StatementOptions, Transcript};
use wit::turns::{RollbackRequest, RolledBack, Settings, StepInfo};
use wit::types::{Outcome, Request, TurnResult};

/// The component's file, for other runtimes to load.
pub const WASM: &[u8] = include_bytes!("../run-agent.wasm");

/// Each world's component, by its file's name. The first is [`WASM`].
pub const COMPONENTS: [(&str, &[u8]); 3] = [
    ("run-agent.wasm", WASM),
    (
        "run-agent-plain-turn.wasm",
        include_bytes!("../run-agent-plain-turn.wasm"),
    ),
    (
        "run-agent-verifier.wasm",
        include_bytes!("../run-agent-verifier.wasm"),
    ),
];

/// The WIT package, as paths and texts.
pub const WIT: [(&str, &str); 10] = [
    ("world.wit", include_str!("../wit/world.wit")),
    ("types.wit", include_str!("../wit/types.wit")),
    ("sprites.wit", include_str!("../wit/sprites.wit")),
    ("services.wit", include_str!("../wit/services.wit")),
    ("turns.wit", include_str!("../wit/turns.wit")),
    ("records.wit", include_str!("../wit/records.wit")),
    ("receipts.wit", include_str!("../wit/receipts.wit")),
    ("artifacts.wit", include_str!("../wit/artifacts.wit")),
    ("deps/clocks.wit", include_str!("../wit/deps/clocks.wit")),
    ("deps/random.wit", include_str!("../wit/deps/random.wit")),
];

/// How often a running instance is checked against its CPU time.
const TICK: Duration = Duration::from_millis(50);
const WASI_IMPORTS: [&str; 3] = [
    "wasi:clocks/wall-clock",
    "wasi:clocks/monotonic-clock",
    "wasi:random/random",
];
const OWN_IMPORTS: [&str; 8] = [
    "types",
    "sprites",
    "observer",
    "projects",
    "fountain",
    "artifact-types",
    "artifact-server",
    "artifact-store",
];

/// What one instance may use.
#[derive(Clone, Copy, Debug)]
pub struct Limits {
    /// The default is 512 MiB.
    pub memory_bytes: usize,
    /// Time in the component's own code, not in its imports. The default is five minutes.
    pub cpu_time: Duration,
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            memory_bytes: 512 << 20,
            cpu_time: Duration::from_secs(300),
        }
    }
}

struct Compiled {
    component: wasmtime::component::Component,
    digest: String,
    /// The linked component, for each set of imports that has been used.
    linked: Mutex<HashMap<TypeId, Box<dyn Any + Send>>>,
}

/// The compiled component. Clones share the code, and every call gets a fresh instance.
#[derive(Clone)]
pub struct Component {
    compiled: Arc<Compiled>,
    limits: Limits,
    clock: Option<Clock>,
}

impl Component {
    /// The component that this crate was built with, compiled ahead of time.
    pub fn embedded() -> Result<Self> {
        static EMBEDDED: Mutex<Option<Component>> = Mutex::new(None);
        let mut embedded = run_agent_base::lock(&EMBEDDED);
        if let Some(component) = &*embedded {
            return Ok(component.clone());
        }
        let component = Self::new(
            precompiled::load().or_trap()?,
            concat!("sha256:", env!("COMPONENT_SHA256")).into(),
        )?;
        Ok(embedded.insert(component).clone())
    }

    /// Compiles another build of the world. One that imports anything outside it is refused.
    pub fn compile(wasm: &[u8]) -> Result<Self> {
        Self::compile_with(&config::engine_config(), wasm)
    }

    /// The embedded component with a pool for `instances` at once, which makes a fresh instance
    /// cheaper. It takes a second or two to compile, and reserves address space, so it suits a
    /// process that lives long. A runner's turn needs up to three instances.
    pub fn pooled(instances: u32) -> Result<Self> {
        let mut pool = PoolingAllocationConfig::new();
        pool.total_component_instances(instances)
            .total_memories(instances)
            .total_tables(instances * 4)
            .total_core_instances(instances * 8);
        pool.max_memory_size(Limits::default().memory_bytes)
            .linear_memory_keep_resident(256 << 10)
            .table_keep_resident(64 << 10);
        let mut config = wasmtime::Config::new();
        config.epoch_interruption(true).allocation_strategy(pool);
        Self::compile_with(&config, WASM)
    }

    fn compile_with(config: &wasmtime::Config, wasm: &[u8]) -> Result<Self> {
        let component =
            wasmtime::component::Component::from_binary(&Engine::new(config).or_trap()?, wasm)
                .or_trap()?;
        for (name, _) in component.component_type().imports(component.engine()) {
            let unversioned = name.split('@').next().unwrap_or(name);
            if !WASI_IMPORTS.contains(&unversioned)
                && !unversioned
                    .strip_prefix("run-agent:turn/")
                    .is_some_and(|own| OWN_IMPORTS.contains(&own))
            {
                return Err(Error::Component(format!(
                    "it imports `{name}`, which the world does not allow"
                )));
            }
        }
        Self::new(component, Id::of(wasm).digest())
    }

    fn new(component: wasmtime::component::Component, digest: String) -> Result<Self> {
        let engine = component.engine().weak();
        let tick = move || {
            while engine
                .upgrade()
                .map(|engine| engine.increment_epoch())
                .is_some()
            {
                std::thread::sleep(TICK);
            }
        };
        std::thread::Builder::new()
            .stack_size(64 << 10)
            .spawn(tick)
            .doing("start the component's clock")?;
        Ok(Self {
            compiled: Arc::new(Compiled {
                component,
                digest,
                linked: Mutex::default(),
            }),
            limits: Limits::default(),
            clock: None,
        })
    }

    /// Replaces the limits on each instance.
    pub fn with_limits(self, limits: Limits) -> Self {
        Self { limits, ..self }
    }

    /// Replaces the wall clock, from which a turn's times come.
    pub fn with_clock(self, clock: impl Fn() -> SystemTime + Send + Sync + 'static) -> Self {
        Self {
            clock: Some(Arc::new(clock)),
            ..self
        }
    }

    /// The digest of the component's file.
    pub fn digest(&self) -> &str {
        &self.compiled.digest
    }

    #[doc(hidden)]
    pub fn pure(&self) -> Result<Instance<()>> {
        self.instantiate(Sprites::new(None), ())
    }

    /// The step's kind and rollback policy.
    pub fn describe(&self) -> Result<StepInfo> {
        let Instance { store, exports } = self.pure()?;
        exports
            .run_agent_turn_turns()
            .call_describe(store)
            .or_trap()
    }

    /// Settings for a plain turn on an exact backend.
    pub fn default_settings(&self, component: &str, builder_id: &str) -> Result<Settings> {
        let Instance { store, exports } = self.pure()?;
        exports
            .run_agent_turn_turns()
            .call_default_settings(store, component, builder_id)
            .or_trap()
    }

    /// Runs a plain turn: the settings must not ask for an observer, a project or the Artifact
    /// tool.
    pub fn run(
        &self,
        backend: Arc<dyn Backend>,
        request: &Request,
        settings: &Settings,
    ) -> Result<Outcome> {
        let Instance { store, exports } = self.instantiate(Sprites::new(Some(backend)), ())?;
        Ok(exports
            .run_agent_turn_turns()
            .call_run(store, request, settings)
            .or_trap()??)
    }

    /// Restores a sprite to a turn's checkpoint, and does nothing else.
    pub fn rollback(
        &self,
        backend: Arc<dyn Backend>,
        request: &RollbackRequest,
    ) -> Result<RolledBack> {
        let Instance { store, exports } = self.instantiate(Sprites::new(Some(backend)), ())?;
        let sprite = request
            .saved
            .as_ref()
            .map(|saved| &saved.sprite_id)
            .or(request.sprite_name.as_ref());
        let rolled_back = exports
            .run_agent_turn_turns()
            .call_rollback(store, request)
            .or_trap()?;
        rolled_back.map_err(|cause| {
            Error::sprite("restore", sprite.map_or_default(String::as_str))(cause.into())
        })
    }

    /// Reads and checks chant's request JSON.
    pub fn parse_request(&self, json: &[u8]) -> Result<Request> {
        let Instance { store, exports } = self.pure()?;
        Ok(exports
            .run_agent_turn_records()
            .call_parse_request(store, json)
            .or_trap()??)
    }

    /// Reads a saved result.
    pub fn parse_result(&self, json: &[u8]) -> Result<TurnResult> {
        let Instance { store, exports } = self.pure()?;
        Ok(exports
            .run_agent_turn_records()
            .call_parse_result(store, json)
            .or_trap()??)
    }

    /// chant's result JSON.
    pub fn result_json(&self, result: &TurnResult) -> Result<String> {
        let Instance { store, exports } = self.pure()?;
        exports
            .run_agent_turn_records()
            .call_result_json(store, result)
            .or_trap()
    }

    /// chant's transcript digest.
    pub fn transcript_digest(&self, transcript: &Transcript) -> Result<String> {
        let Instance { store, exports } = self.pure()?;
        exports
            .run_agent_turn_records()
            .call_transcript_digest(store, transcript)
            .or_trap()
    }

    /// The digest that ends a source ref or an attestation ref.
    pub fn extract_digest(&self, reference: &str) -> Result<Option<String>> {
        let Instance { store, exports } = self.pure()?;
        exports
            .run_agent_turn_records()
            .call_extract_digest(store, reference)
            .or_trap()
    }

    /// chant's statement, with no evidence added.
    pub fn statement(
        &self,
        agent: &str,
        result: &TurnResult,
        options: &StatementOptions,
    ) -> Result<String> {
        let Instance { store, exports } = self.pure()?;
        Ok(exports
            .run_agent_turn_records()
            .call_statement(store, agent, result, options)
            .or_trap()??)
    }

    /// A turn's entry in a chant build archive.
    pub fn archive_entry(&self, component: &str, result: &TurnResult) -> Result<Entry> {
        let Instance { store, exports } = self.pure()?;
        Ok(exports
            .run_agent_turn_records()
            .call_archive_entry(store, component, result)
            .or_trap()??)
    }

    /// Checks a statement against a receipt's files. It does not check a signature.
    pub fn check_receipt(&self, receipt: &Receipt, policy: &Policy) -> Result<Verdict> {
        let Instance { store, exports } = self.pure()?;
        exports
            .run_agent_turn_receipts()
            .call_check(store, receipt, policy)
            .or_trap()
    }

    #[doc(hidden)]
    pub fn check_sprite_name(&self, name: &str) -> Result<()> {
        let Instance { store, exports } = self.pure()?;
        Ok(exports
            .run_agent_turn_records()
            .call_check_sprite_name(store, name)
            .or_trap()??)
    }
}

impl<I> Instance<I> {
    /// Refuses a root that holds a protected path, or lies in one. All are resolved.
    pub fn admit_root(&mut self, protected: &[std::path::PathBuf], root: &Path) -> Result<()> {
        for path in protected {
            let admitted = self
                .exports
                .run_agent_turn_artifact_tool()
                .call_admit_root(
                    &mut self.store,
                    &path.to_string_lossy(),
                    &root.to_string_lossy(),
                )
                .or_trap()?;
            admitted.map_err(|_| Error::Overlap {
                protected: path.into(),
                root: root.into(),
            })?;
        }
        Ok(())
    }
}

impl Request {
    /// A request for a fresh sprite, with no images.
    pub fn new(agent: impl Into<String>, prompt: impl Into<String>) -> Self {
        Self {
            agent: agent.into(),
            prompt: prompt.into(),
            images: Vec::new(),
            sprite_name: None,
            base_image: None,
            checkpoint_comment: None,
            source_ref: None,
            model: None,
        }
    }
}
