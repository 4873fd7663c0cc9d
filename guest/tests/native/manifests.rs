use percent_encoding::{CONTROLS, percent_encode};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use run_agent_guest::manifest::{parse, spell};
use run_agent_guest::wit::manifests::{FileMode, Listing};
use serde_json::json;

const MODES: [(FileMode, &str); 3] = [
    (FileMode::Regular, "100644"),
    (FileMode::Executable, "100755"),
    (FileMode::Link, "120000"),
];

/// Each file is a path, and a place in `MODES`.
fn listing(files: &[(Vec<u8>, usize)]) -> Listing {
    Listing {
        paths: files
            .iter()
            .flat_map(|(path, _)| [&path[..], b"\0"].concat())
            .collect(),
        modes: files.iter().map(|(_, mode)| MODES[*mode].0).collect(),
        ids: vec![0xab; 32 * files.len()],
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]
    #[test]
    fn any_names_come_back_from_json_that_others_can_read_however_it_is_cut(
        files in prop::collection::vec((prop::collection::vec(1u8.., 1..12), 0..3usize), 1..8),
        cut: prop::sample::Index,
    ) {
        let entry = |(path, mode): &(Vec<u8>, usize)| {
            let path = percent_encode(path, &const { CONTROLS.add(b'%') }).to_string();
            json!({"path": path, "mode": MODES[*mode].1, "id": "ab".repeat(32)})
        };
        let text = json!({
            "version": 1,
            "files": files.iter().map(entry).collect::<Vec<_>>(),
        }).to_string();
        let (first, last) = files.split_at(1 + cut.index(files.len()));
        let parts = [spell(&listing(first), true, false), spell(&listing(last), false, true)];
        prop_assert_eq!(parts.map(Result::unwrap).concat(), text.as_bytes());
        prop_assert_eq!(parse(text.as_bytes()), Ok(listing(&files)));
    }
}

#[test]
fn another_spelling_of_the_same_tree_is_refused() {
    let text = spell(
        &listing(&[(b"a/b".into(), 0), (b"c\xff".into(), 2)]),
        true,
        true,
    )
    .unwrap();
    let text = String::from_utf8(text).unwrap();
    assert!(parse(text.as_bytes()).is_ok());
    for (from, to) in [
        ("a/b", "a%2Fb"),
        ("a/b", r"a\/b"),
        ("a/b", r"\u0061/b"),
        ("a/b", "a%00"),
        ("%FF", "%ff"),
        ("abab", "ABab"),
        ("abab", "ab"),
        ("},{", "}, {"),
        ("},{", "}{"),
        ("[{", "[,{"),
        ("}]", "},]"),
        (":1,", ":2,"),
        ("]}", "]}\n"),
        ("100644", "0100644"),
        (r#""mode""#, r#""more":1,"mode""#),
    ] {
        assert!(
            parse(text.replacen(from, to, 1).as_bytes()).is_err(),
            "{to}"
        );
    }
}

#[test]
fn columns_of_different_lengths_are_refused() {
    let whole = listing(&[(b"a".into(), 0)]);
    for uneven in [
        Listing {
            paths: b"a".into(),
            ..whole.clone()
        },
        Listing {
            modes: Vec::new(),
            ..whole.clone()
        },
        Listing {
            ids: vec![0; 33],
            ..whole
        },
    ] {
        assert!(spell(&uneven, true, true).is_err());
    }
}
