//! The order of the host's crates.

use std::process::Command;

use serde_json::Value;

/// Each crate, with all of ours that it may use. Those are all above it.
const CRATES: [(&str, &[&str]); 11] = [
    ("base", &[]),
    ("store", &["base"]),
    ("project", &["base", "store"]),
    ("sprite", &["base", "store", "project"]),
    ("component", &["base", "sprite"]),
    ("gate", &["base"]),
    ("local", &["base", "store", "project", "sprite"]),
    ("fly", &["base", "sprite", "gate"]),
    (
        "runner",
        &["base", "store", "project", "sprite", "component", "gate"],
    ),
    (
        "emulator",
        &["base", "store", "sprite", "gate", "local", "runner"],
    ),
    ("temporal", &["base", "sprite", "gate", "runner"]),
];

#[test]
fn no_crate_uses_one_below_it_or_the_guest() {
    let listed = Command::new(env!("CARGO"))
        .args(["metadata", "--no-deps", "--format-version=1"])
        .output()
        .unwrap();
    let metadata: Value = serde_json::from_slice(&listed.stdout).unwrap();
    let ours = |item: &Value| {
        item["name"]
            .as_str()?
            .strip_prefix("run-agent-")
            .map(String::from)
    };
    let mut checked = 0;
    for package in metadata["packages"].as_array().unwrap() {
        let used: Vec<String> = package["dependencies"]
            .as_array()
            .unwrap()
            .iter()
            .filter_map(ours)
            .collect();
        if ours(package).is_some_and(|name| name == "fuzz") {
            continue;
        }
        assert!(
            !used.contains(&"guest".into()),
            "{} links the guest",
            package["name"]
        );
        let Some(name) = ours(package).filter(|name| name != "guest") else {
            continue;
        };
        let place = CRATES
            .iter()
            .position(|(known, _)| *known == name)
            .unwrap_or_else(|| panic!("{name} is new"));
        for other in &used {
            let is_above = CRATES[..place].iter().any(|(known, _)| known == other);
            assert!(
                is_above && CRATES[place].1.contains(&other.as_str()),
                "{name} uses {other}"
            );
        }
        checked += 1;
    }
    assert_eq!(checked, CRATES.len());
}
