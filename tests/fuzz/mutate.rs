//! A seeded mutation fuzzer, shared by the guest's and the host's parser tests. It runs a few
//! thousand cases; with FUZZ_SECONDS set, it runs for that long.

use std::time::{Duration, Instant};

const QUICK_CASES: u64 = 2000;
const TOKENS: [&[u8]; 14] = [
    b"\0",
    b"\n",
    b"\"",
    b"\\",
    b"/",
    b"..",
    b"{",
    b"[",
    b"null",
    b"-1",
    b"99999999999999999999",
    b"\xff",
    b"\xf0\x9f\x98\x80",
    b"%2f",
];

pub fn fuzz(samples: &[&[u8]], check: impl Fn(&[u8])) {
    let limit = std::env::var("FUZZ_SECONDS").ok().map(|seconds| Duration::from_secs(seconds.parse().unwrap()));
    let started = Instant::now();
    for seed in (0..).take_while(|&seed| limit.map_or(seed < QUICK_CASES, |limit| started.elapsed() < limit)) {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut bytes = samples[random.usize(..samples.len())].to_vec();
        for _ in 0..random.usize(1..5) {
            let start = random.usize(..=bytes.len());
            let end = (start + random.usize(..12)).min(bytes.len());
            let donor = samples[random.usize(..samples.len())];
            let piece = match random.usize(..5) {
                0 => vec![],
                1 => vec![random.u8(..)],
                2 => TOKENS[random.usize(..TOKENS.len())].to_vec(),
                3 => TOKENS[random.usize(..TOKENS.len())].repeat(random.usize(..300)),
                _ => donor[random.usize(..=donor.len())..].iter().take(random.usize(..60)).copied().collect(),
            };
            bytes.splice(start..end, piece);
        }
        let checked = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| check(&bytes)));
        assert!(checked.is_ok(), "seed {seed}: {}", bytes.escape_ascii());
    }
}
