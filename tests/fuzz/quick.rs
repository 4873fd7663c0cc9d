//! Each target on seeded changes to its samples.

use std::cell::Cell;

use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::{RngSeed, TestRunner};

const CASES: u32 = 2000;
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

/// A sample in which a few stretches have been replaced.
fn changed(samples: Vec<Vec<u8>>) -> impl Strategy<Value = Vec<u8>> {
    let piece = prop_oneof![
        prop::collection::vec(any::<u8>(), 0..2),
        select(&TOKENS[..]).prop_map(Vec::from),
        (select(&TOKENS[..]), 0..300usize).prop_map(|(token, times)| token.repeat(times)),
        (select(samples.clone()), any::<Index>(), 0..60usize).prop_map(|(donor, start, length)| {
            donor[start.index(donor.len())..]
                .iter()
                .take(length)
                .copied()
                .collect()
        }),
    ];
    let edits = prop::collection::vec((any::<Index>(), 0..12usize, piece), 1..5);
    (select(samples), edits).prop_map(|(mut bytes, edits)| {
        for (start, length, piece) in edits {
            let start = start.index(bytes.len() + 1);
            bytes.splice(start..bytes.len().min(start + length), piece);
        }
        bytes
    })
}

/// A check that no input reaches could never fail, so each must be reached, by its samples and by
/// some changes.
#[test]
fn every_property_is_reached_and_holds() {
    for target in super::targets() {
        assert!(
            target.samples.iter().all(|sample| (target.check)(sample)),
            "{}: a sample is refused",
            target.name
        );
        let config = ProptestConfig {
            cases: CASES,
            rng_seed: RngSeed::Fixed(1),
            failure_persistence: None,
            ..ProptestConfig::default()
        };
        let reached = Cell::new(0);
        let ran = TestRunner::new(config).run(&changed(target.samples), |bytes| {
            reached.update(|count| count + u32::from((target.check)(&bytes)));
            Ok(())
        });
        assert!(
            ran.is_ok() && reached.get() > 0,
            "{}: reached {reached:?} times, {ran:?}",
            target.name
        );
    }
}
