//! A component that misbehaves is stopped, and the host lives on.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use run_agent::backend::Backend;
use run_agent::backend::fake::{Behaviour, Fake};
use run_agent::component::wit::turns::Settings;
use run_agent::component::{COMPONENTS, Component, Limits, WASM};
use run_agent::{Aftermath, Error, Request};
use wasmtime::component::types::ComponentItem;

/// The real component, with one more core module, whose start function is `body`.
fn with_start_function(body: &str) -> Component {
    let nested = wat::parse_str(format!(
        "(component (core module (memory 1) (func {body}) (start 0)) (core instance (instantiate \
         0)))"
    ))
    .unwrap();
    let section = |id: u8, bytes: &[u8]| {
        [
            &[
                id,
                u8::try_from(bytes.len())
                    .ok()
                    .filter(|length| *length < 128)
                    .unwrap(),
            ],
            bytes,
        ]
        .concat()
    };
    // Instantiating a nested component needs its index, which follows those that are there.
    let compiled = (0..16).find_map(|index| {
        Component::compile(&[WASM, &section(4, &nested), &section(5, &[1, 0, index, 0])].concat())
            .ok()
    });
    compiled.unwrap().with_limits(Limits {
        memory_bytes: 32 << 20,
        cpu_time: Duration::from_millis(200),
    })
}

fn assert_stopped<T>(result: Result<T, Error>, reason: &str) {
    let error = result.err().unwrap();
    assert!(
        matches!(error, Error::Component(_)) && error.to_string().contains(reason),
        "{error}"
    );
    assert_eq!(
        Component::embedded().unwrap().describe().unwrap().kind,
        "run-agent"
    );
}

#[test]
fn one_that_loops() {
    assert_stopped(
        with_start_function("(loop (br 0))").describe(),
        "200ms of CPU time",
    );
}

#[test]
fn one_that_allocates_without_end() {
    assert_stopped(
        with_start_function("(loop (drop (memory.grow (i32.const 64))) (br 0))").describe(),
        "32 MiB of memory",
    );
}

#[test]
fn the_real_one_imports_only_its_world() {
    assert_eq!(
        Component::compile(WASM).unwrap().digest(),
        Component::embedded().unwrap().digest()
    );
}

#[test]
fn one_that_imports_more_than_the_world_allows() {
    let greedy =
        wat::parse_str(r#"(component (import "wasi:filesystem/preopens@0.2.0" (instance)))"#)
            .unwrap();
    assert_stopped(Component::compile(&greedy), "wasi:filesystem/preopens");
}

#[test]
fn one_that_calls_an_import_that_it_was_not_given() {
    let component = Component::embedded().unwrap();
    let settings = Settings {
        project: true,
        ..component.default_settings("demo", "urn:test").unwrap()
    };
    assert_stopped(
        component.run(
            Arc::new(Fake::default()),
            &Request::new("true", ""),
            &settings,
        ),
        "projects",
    );
}

#[test]
fn waiting_for_an_agent_costs_no_cpu_time() {
    let component = Component::embedded().unwrap().with_limits(Limits {
        cpu_time: Duration::from_millis(300),
        ..Limits::default()
    });
    let settings = Settings {
        timeout_ms: 1500,
        ..component.default_settings("demo", "urn:test").unwrap()
    };
    let hanging = Arc::new(Fake::scripted(|_| Behaviour {
        hangs: true,
        ..Behaviour::default()
    }));
    assert!(
        component
            .run(hanging, &Request::new("true", ""), &settings)
            .unwrap()
            .stopped
            .is_some()
    );
}

#[test]
fn each_component_has_just_its_worlds_functions() {
    let engine = wasmtime::Engine::default();
    let [runner, plain_turn, verifier] = COMPONENTS.map(|(_, wasm)| {
        let signature = wasmtime::component::Component::new(&engine, wasm)
            .unwrap()
            .component_type();
        let has_functions = |item: &ComponentItem| {
            let ComponentItem::ComponentInstance(interface) = item else {
                return false;
            };
            interface
                .exports(&engine)
                .any(|(_, export)| matches!(export.ty, ComponentItem::ComponentFunc(_)))
        };
        let short = |name: &str| name.split(['/', '@']).nth(1).unwrap().to_owned();
        let imports = signature
            .imports(&engine)
            .filter(|(_, import)| has_functions(&import.ty))
            .map(|(name, _)| short(name));
        let exports = signature.exports(&engine).map(|(name, _)| short(name));
        [imports.collect::<BTreeSet<_>>(), exports.collect()]
            .map(|names| Vec::from_iter(names).join(" "))
    });
    assert_eq!(verifier, ["", "envelopes manifests receipts"]);
    assert_eq!(
        plain_turn,
        [
            "monotonic-clock random sprites wall-clock",
            "envelopes manifests receipts records turns"
        ]
    );
    assert_eq!(
        runner,
        [
            "artifact-server artifact-store fountain monotonic-clock observer projects random \
             sprites wall-clock",
            "artifact-tool envelopes manifests receipts records turns"
        ]
    );
}

#[test]
fn a_backend_that_panics_has_its_turn_undone() {
    let component = Component::embedded().unwrap();
    let backend = Arc::new(Fake::scripted(|_| panic!("a fault in the backend")));
    let ran = component.run(
        backend.clone(),
        &Request::new("true", ""),
        &component.default_settings("demo", "urn:test").unwrap(),
    );
    assert!(matches!(ran, Err(Error::Broken(broken)) if broken.aftermath == Aftermath::Destroyed));
    assert_eq!(backend.list().unwrap(), Vec::<String>::new());
}
