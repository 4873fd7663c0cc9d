//! What an embedding host has of the Artifact tool: the mount, grants in mid-run, and consent.

use std::assert_matches;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use run_agent::{Consent, Control, Error, Observer, Options, Progress, Request};
use serde_json::json;

use crate::support::runner;

fn call(arguments: serde_json::Value) -> String {
    let message = json!({
        "jsonrpc": "2.0",
        "id": 1,
        "method": "tools/call",
        "params": { "name": "Artifact", "arguments": arguments },
    });
    format!("echo '{message}' | $RUN_AGENT_ARTIFACT_TOOL >/dev/null; ")
}

#[derive(Default)]
struct Embedder {
    control: Control,
    storage: PathBuf,
    seen: Mutex<Vec<String>>,
}

impl Observer for Embedder {
    fn artifact_tool_mounted(&self, turn: &str) {
        self.seen.lock().unwrap().push(turn.into());
    }

    fn progress(&self, step: &Progress) {
        if matches!(step, Progress::AgentStarted { .. }) {
            assert_matches!(
                self.control.grant_read_root(self.storage.parent().unwrap()),
                Err(Error::Overlap { .. })
            );
            assert_matches!(
                self.control.grant_read_root(&self.storage.join("blobs")),
                Err(Error::Overlap { .. })
            );
            self.control
                .grant_read_root("/home/sprite/granted".as_ref())
                .unwrap();
        }
    }

    fn approve(&self, consent: &Consent) -> Option<bool> {
        self.seen
            .lock()
            .unwrap()
            .push(format!("{} {:?}", consent.component, consent.name));
        Some(true)
    }
}

#[test]
fn an_embedder_is_told_of_the_mount_grants_roots_and_gives_consent() {
    let ((runner, _home), project, outside) = (
        runner(),
        tempfile::tempdir().unwrap(),
        tempfile::tempdir().unwrap(),
    );
    let (storage, declaration) = (
        outside.path().join("store"),
        outside.path().join("host.json"),
    );
    std::fs::write(&declaration, json!({ "storageDir": storage }).to_string()).unwrap();
    let mut options = Options::default();
    (options.dir, options.artifact_host) = (Some(project.path().into()), Some(declaration));
    let embedder = Arc::new(Embedder {
        storage,
        ..Embedder::default()
    });

    let publish = |folder: &str| {
        format!(
            "mkdir ~/{folder}; echo x >~/{folder}/f; {}",
            call(json!({
                "action": "publish",
                "name": folder,
                "path": format!("/home/sprite/{folder}/f"),
            }))
        )
    };
    let first = runner
        .run_with(
            &Request::new(publish("granted") + &publish("other"), ""),
            &options,
            embedder.clone(),
            &embedder.control,
        )
        .unwrap();
    let files = first.result["artifacts"]["files"].as_array().unwrap();
    assert_eq!(
        files.iter().map(|file| &file["path"]).collect::<Vec<_>>(),
        ["artifacts/granted"]
    );

    options.component = Some("reader".into());
    let read = Request::new(
        call(json!({ "action": "read", "name": "granted", "component": "default" })),
        "",
    );
    let second = runner
        .run_with(&read, &options, embedder.clone(), &embedder.control)
        .unwrap();
    assert!(second.statement().unwrap().contains("artifacts/granted"));
    assert!(
        !runner
            .run(&read, &options)
            .unwrap()
            .statement()
            .unwrap()
            .contains("artifacts/granted")
    );
    assert_eq!(
        *embedder.seen.lock().unwrap(),
        [first.id, second.id, "default Some(\"granted\")".into()]
    );
}
