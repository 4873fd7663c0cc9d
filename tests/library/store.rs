//! The store's format version, and damage to it.

use std::assert_matches;

use run_agent::receipt::{Verdict, VerifyOptions};
use run_agent::{ApplyOptions, Error, Options, Request, Runner};

use crate::support::runner;

#[test]
fn a_newer_format_is_refused_and_left_alone() {
    let (runner, home) = runner();
    drop(runner);
    let database = rusqlite::Connection::open(home.path().join("store.db")).unwrap();
    database.pragma_update(None, "user_version", 99).unwrap();
    assert_matches!(
        Runner::open(home.path()).err(),
        Some(Error::NewerFormat { found: 99, .. })
    );
    assert_eq!(
        database.pragma_query_value(None, "user_version", |row| row.get(0)),
        Ok(99)
    );
}

#[test]
fn damaged_content_is_never_verified_or_applied() {
    // A patch can be written again from its trees, and a file that is nowhere else cannot.
    for (damaged, verdict, written) in [
        ("%+new%", Verdict::Forged, Some("new\n")),
        ("blob 4%", Verdict::Passed, None),
    ] {
        let ((runner, home), project) = (runner(), tempfile::tempdir().unwrap());
        let mut options = Options::default();
        options.dir = Some(project.path().into());
        let turn = runner
            .run(&Request::new("echo new >a", ""), &options)
            .unwrap();
        let database = rusqlite::Connection::open(home.path().join("store.db")).unwrap();
        let damage = "UPDATE inline_objects SET bytes = CAST(substr(bytes, 1, length(bytes) - 1) \
                      || 'X' AS BLOB) WHERE CAST(bytes AS TEXT) LIKE ?";
        assert_eq!(database.execute(damage, [damaged]), Ok(1));

        assert_eq!(
            runner
                .verify(&turn, &VerifyOptions::default())
                .unwrap()
                .verdict,
            verdict
        );
        assert_eq!(
            runner.apply(&turn, &ApplyOptions::default()).is_ok(),
            written.is_some()
        );
        assert_eq!(
            std::fs::read_to_string(project.path().join("a"))
                .ok()
                .as_deref(),
            written
        );
        assert_eq!(
            project.path().read_dir().unwrap().count(),
            written.iter().count()
        );
    }
}
