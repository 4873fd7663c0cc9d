//! libFuzzer's way in. An input's first byte chooses the parser.
#![no_main]

use std::path::Path;
use std::sync::LazyLock;

use run_agent_fuzz::{Target, targets};

static TARGETS: LazyLock<Vec<Target>> = LazyLock::new(targets);

/// Puts the samples in the folder that `FUZZ_CORPUS` names, before libFuzzer reads it.
fn write_samples() {
    let Some(corpus) = std::env::var_os("FUZZ_CORPUS") else {
        return;
    };
    for (choice, target) in (0u8..).zip(&*TARGETS) {
        for (index, sample) in target.samples.iter().enumerate() {
            std::fs::write(
                Path::new(&corpus).join(format!("{}-{index}", target.name)),
                [&[choice], &sample[..]].concat(),
            )
            .unwrap();
        }
    }
}

libfuzzer_sys::fuzz_target!(init: write_samples(), |input: &[u8]| {
    if let Some((&choice, bytes)) = input.split_first() {
        (TARGETS[usize::from(choice) % TARGETS.len()].check)(bytes);
    }
});
