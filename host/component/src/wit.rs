//! The component's types, generated from the WIT package, which documents them.

mod generated {
    wasmtime::component::bindgen!({
        path: "wit",
        world: "runner",
        imports: { "run-agent:turn/sprites": trappable },
        with: {
            "wasi:clocks/wall-clock": wasmtime_wasi::p2::bindings::clocks::wall_clock,
            "wasi:clocks/monotonic-clock": wasmtime_wasi::p2::bindings::clocks::monotonic_clock,
            "wasi:random/random": wasmtime_wasi::p2::bindings::random::random,
            "run-agent:turn/sprites.process": super::super::sprites::HashedProcess,
            "run-agent:turn/sprites.reader": super::super::sprites::OpenFile,
        },
    });
}

pub use generated::exports::run_agent::turn::{artifact_tool, manifests, receipts, records, turns};
pub use generated::run_agent::turn::{
    artifact_server, artifact_store, artifact_types, fountain, observer, projects, sprites, types,
};
pub use generated::{Runner as Exports, RunnerPre as LinkedExports};
