//! One instance of the component: fresh memory, capped in size and in CPU time, with a clock and
//! randomness, and no files, sockets or environment.

use std::any::TypeId;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime, UNIX_EPOCH};

use run_agent_base::error::Result;
use run_agent_base::lock;
use wasmtime::component::types::ComponentItem;
use wasmtime::component::{HasSelf, Linker, ResourceTable};
use wasmtime::{CallHook, ResourceLimiter, Store, UpdateDeadline};
use wasmtime_wasi::clocks::{WasiClocks, WasiClocksView};
use wasmtime_wasi::p2::bindings::{clocks, random};
use wasmtime_wasi::random::{WasiRandom, WasiRandomView};
use wasmtime_wasi::{HostWallClock, WasiCtx, WasiCtxView, WasiView};

use super::Component;
use super::errors::OrTrap;
use super::sprites::Sprites;
use super::wit::{self, Exports, LinkedExports};

const MAX_TABLE_ELEMENTS: usize = 100_000;

/// The optional imports that an instance gets. The others are traps.
pub trait Imports: Sized + Send + 'static {
    fn link(linker: &mut Linker<State<Self>>) -> wasmtime::Result<()>;
}

impl Imports for () {
    fn link(_: &mut Linker<State<Self>>) -> wasmtime::Result<()> {
        Ok(())
    }
}

pub struct State<I> {
    pub imports: I,
    sprites: Sprites,
    wasi: WasiCtx,
    table: ResourceTable,
    memory: MemoryCap,
    stopwatch: Stopwatch,
}

impl<I: Send> WasiView for State<I> {
    fn ctx(&mut self) -> WasiCtxView<'_> {
        WasiCtxView {
            ctx: &mut self.wasi,
            table: &mut self.table,
        }
    }
}

/// The bytes that all of an instance's memories together may still take.
struct MemoryCap {
    left: usize,
    limit: usize,
}

impl ResourceLimiter for MemoryCap {
    fn memory_growing(
        &mut self,
        current: usize,
        desired: usize,
        _: Option<usize>,
    ) -> wasmtime::Result<bool> {
        let over = || {
            wasmtime::Error::msg(format!(
                "it wanted more than its {} MiB of memory",
                self.limit >> 20
            ))
        };
        self.left = self.left.checked_sub(desired - current).ok_or_else(over)?;
        Ok(true)
    }

    fn table_growing(
        &mut self,
        _: usize,
        desired: usize,
        _: Option<usize>,
    ) -> wasmtime::Result<bool> {
        if desired > MAX_TABLE_ELEMENTS {
            Err(wasmtime::Error::msg("it wanted too large a table"))
        } else {
            Ok(true)
        }
    }

    fn tables(&self) -> usize {
        16
    }
}

/// Runs only while the component's own code does, so the hours that it may wait for an agent cost
/// it nothing.
#[derive(Default)]
struct Stopwatch {
    earlier: Duration,
    running_since: Option<Instant>,
}

impl Stopwatch {
    fn note(&mut self, transition: CallHook) {
        self.earlier = self.elapsed();
        self.running_since = transition.exiting_host().then(Instant::now);
    }

    fn elapsed(&self) -> Duration {
        self.earlier + self.running_since.map_or_default(|start| start.elapsed())
    }
}

pub type Clock = Arc<dyn Fn() -> SystemTime + Send + Sync>;

struct InjectedClock(Clock);

impl HostWallClock for InjectedClock {
    fn resolution(&self) -> Duration {
        Duration::from_nanos(1)
    }

    fn now(&self) -> Duration {
        (self.0)().duration_since(UNIX_EPOCH).unwrap_or_default()
    }
}

pub struct Instance<I: 'static> {
    pub store: Store<State<I>>,
    pub exports: Exports,
}

impl Component {
    #[doc(hidden)]
    pub fn instantiate<I: Imports>(&self, sprites: Sprites, imports: I) -> Result<Instance<I>> {
        let linked = self.linked::<I>().or_trap()?;
        let mut wasi = WasiCtx::builder();
        if let Some(clock) = &self.clock {
            wasi.wall_clock(InjectedClock(clock.clone()));
        }
        let memory = MemoryCap {
            left: self.limits.memory_bytes,
            limit: self.limits.memory_bytes,
        };
        let mut store = Store::new(
            linked.engine(),
            State {
                imports,
                sprites,
                wasi: wasi.build(),
                table: ResourceTable::new(),
                memory,
                stopwatch: Stopwatch::default(),
            },
        );
        store.limiter(|state| &mut state.memory);

        let cpu_time = self.limits.cpu_time;
        store.set_epoch_deadline(1);
        store.call_hook(|mut store, transition| {
            store.data_mut().stopwatch.note(transition);
            Ok(())
        });
        store.epoch_deadline_callback(move |store| {
            if store.data().stopwatch.elapsed() > cpu_time {
                return Err(wasmtime::Error::msg(format!(
                    "it used more than its {} of CPU time",
                    humantime::format_duration(cpu_time)
                )));
            }
            Ok(UpdateDeadline::Continue(1))
        });
        let exports = linked.instantiate(&mut store).or_trap()?;
        Ok(Instance { store, exports })
    }

    fn linked<I: Imports>(&self) -> wasmtime::Result<LinkedExports<State<I>>> {
        let mut known = lock(&self.compiled.linked);
        if let Some(linked) = known
            .get(&TypeId::of::<I>())
            .and_then(|linked| linked.downcast_ref::<LinkedExports<State<I>>>())
        {
            return Ok(linked.clone());
        }
        let component = &self.compiled.component;
        let mut linker = Linker::<State<I>>::new(component.engine());
        stub_optional_imports(linker.allow_shadowing(true), component)?;
        clocks::wall_clock::add_to_linker::<_, WasiClocks>(&mut linker, |state| state.clocks())?;
        clocks::monotonic_clock::add_to_linker::<_, WasiClocks>(&mut linker, |state| {
            state.clocks()
        })?;
        random::random::add_to_linker::<_, WasiRandom>(&mut linker, |state| state.random())?;
        wit::sprites::add_to_linker::<_, HasSelf<_>>(&mut linker, |state| &mut state.sprites)?;
        I::link(&mut linker)?;
        let linked = LinkedExports::new(linker.instantiate_pre(component)?)?;
        known.insert(TypeId::of::<I>(), Box::new(linked.clone()));
        Ok(linked)
    }
}

/// wasmtime's own helper would also stub WASI, whose version the linker matches loosely.
fn stub_optional_imports<T: 'static>(
    linker: &mut Linker<T>,
    component: &wasmtime::component::Component,
) -> wasmtime::Result<()> {
    let (engine, signature) = (component.engine(), component.component_type());
    for (name, import) in signature
        .imports(engine)
        .filter(|(name, _)| name.starts_with("run-agent:") && !name.contains("/sprites@"))
    {
        let ComponentItem::ComponentInstance(interface) = import.ty else {
            continue;
        };
        let mut stubs = linker.instance(name)?;
        for (function, _) in interface
            .exports(engine)
            .filter(|(_, export)| matches!(export.ty, ComponentItem::ComponentFunc(_)))
        {
            let message =
                format!("it called `{name}#{function}`, which this call does not provide");
            stubs.func_new(function, move |_, _, _, _| {
                Err(wasmtime::Error::msg(message.clone()))
            })?;
        }
    }
    Ok(())
}
