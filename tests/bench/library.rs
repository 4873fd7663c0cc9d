//! The cost of a turn through the library, on an in-memory backend.

use std::sync::Arc;
use std::time::Instant;

use run_agent::backend::fake::{Behaviour, Fake};
use run_agent::component::Component;
use run_agent::{Options, Request, Runner};

fn report(name: &str, repeats: usize, mut turn: impl FnMut()) {
    let time = |_| {
        let started = Instant::now();
        turn();
        started.elapsed()
    };
    let mut times: Vec<_> = (0..repeats).map(time).collect();
    times.sort();
    println!(
        "| {name} | {:.0} µs |",
        times[repeats / 2].as_secs_f64() * 1e6
    );
}

fn main() -> anyhow::Result<()> {
    let behaviour = Behaviour {
        stdout: b"ok\n".into(),
        writes: [("/work/output".into(), b"done\n".into())].into(),
        ..Behaviour::default()
    };
    let backend = Arc::new(Fake::scripted(move |_| behaviour.clone()));
    println!("| Through the library | Median |\n|---|---|");
    for (allocator, component) in [
        ("default", Component::embedded()?),
        ("pooled", Component::pooled(4)?),
    ] {
        let settings = component.default_settings("bench", "urn:bench")?;
        report(
            &format!("A fresh instance and one trivial call, {allocator}"),
            5000,
            || drop(component.describe().unwrap()),
        );
        for (size, repeats, prompt) in [
            ("short", 5000, "hi".into()),
            ("1 MiB", 100, "x".repeat(1 << 20)),
        ] {
            let request = Request::new("./agent.sh", prompt);
            let turn = || {
                assert!(
                    component
                        .run(backend.clone(), &request, &settings)
                        .unwrap()
                        .statement
                        .contains("completed")
                )
            };
            report(
                &format!("A turn and its statement, {size} prompt, {allocator}"),
                repeats,
                turn,
            );
        }
    }
    let home = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR"))?;
    let runner = Runner::open(home.path())?.with_backend(backend);
    report("A turn that is signed and stored", 1000, || {
        assert!(
            runner
                .run(&Request::new("./agent.sh", "hi"), &Options::default())
                .unwrap()
                .succeeded()
        )
    });
    Ok(())
}
