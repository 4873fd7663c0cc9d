//! chant's vectors, byte for byte, through the built component.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use run_agent::backend::Backend;
use run_agent::backend::fake::{Behaviour, Fake};
use run_agent::component::Component;
use run_agent::component::wit::records::{StatementOptions, Transcript};
use run_agent::component::wit::types::{Artifact, Status};
use serde_json::{Value, json};

fn vectors(kind: &str) -> Vec<Value> {
    let all: Value = serde_json::from_str(include_str!("../vectors/chant-0.51.json")).unwrap();
    let vectors = all[kind].as_array().unwrap().clone();
    assert!(!vectors.is_empty());
    vectors
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap()
}

fn optional(value: &Value) -> Option<String> {
    value.as_str().map(Into::into)
}

fn backend(sprite: &Value) -> Arc<Fake> {
    let behaviour = Behaviour {
        stdout: text(&sprite["stdout"]).into(),
        stderr: text(&sprite["stderr"]).into(),
        exit_code: sprite["exitCode"].as_i64().unwrap() as i32,
        writes: optional(&sprite["output"])
            .map(|output| ("/work/output".into(), output.into()))
            .into_iter()
            .collect(),
        ..Behaviour::default()
    };
    let fake = Arc::new(Fake::scripted(move |_| behaviour.clone()));
    fake.create("warm-1", None).unwrap();
    for _ in 1..text(&sprite["checkpointId"])[1..].parse().unwrap() {
        fake.checkpoint("warm-1", "earlier").unwrap();
    }
    fake
}

#[test]
fn turns() {
    for vector in vectors("turns") {
        let expected = &vector["expected"];
        let times = ["startedAt", "endedAt"]
            .map(|name| humantime::parse_rfc3339(text(&expected["output"]["turn"][name])).unwrap());
        let readings = AtomicUsize::new(0);
        let component = Component::embedded()
            .unwrap()
            .with_clock(move || times[readings.fetch_add(1, Ordering::Relaxed)]);
        let request = component
            .parse_request(vector["input"].to_string().as_bytes())
            .unwrap();
        let settings = component
            .default_settings(text(&vector["component"]), text(&vector["builderId"]))
            .unwrap();
        let outcome = component
            .run(backend(&vector["sprite"]), &request, &settings)
            .unwrap();
        assert_eq!(
            component.result_json(&outcome.result).unwrap(),
            expected["output"].to_string()
        );

        let asked = &vector["statementOptions"];
        let options = StatementOptions {
            builder_id: settings.builder_id,
            invocation_id: optional(&asked["invocationId"]),
            finished_on: optional(&asked["finishedOn"]),
        };
        assert_eq!(
            component
                .statement(&request.agent, &outcome.result, &options)
                .unwrap(),
            text(&expected["statement"])
        );
        if asked.is_null() {
            assert_only_adds(
                &serde_json::from_str(text(&expected["statement"])).unwrap(),
                &serde_json::from_str(&outcome.statement).unwrap(),
            );
        }

        let entry = component
            .archive_entry(&settings.component, &outcome.result)
            .unwrap();
        let provenance = json!({
            "sourceRef": entry.provenance.source_ref,
            "artifactDigest": entry.provenance.artifact_digest,
        });
        let entry = json!({
            "kind": entry.kind,
            "path": entry.path,
            "digest": entry.digest,
            "mediaType": entry.media_type,
            "provenance": provenance,
        });
        assert_eq!(entry.to_string(), expected["archiveEntry"].to_string());
    }
}

fn assert_only_adds(chants: &Value, ours: &Value) {
    match chants {
        Value::Object(fields) => fields
            .iter()
            .for_each(|(key, value)| assert_only_adds(value, &ours[key])),
        Value::Array(items) => items
            .iter()
            .enumerate()
            .for_each(|(index, item)| assert_only_adds(item, &ours[index])),
        value => assert_eq!(value, ours),
    }
}

#[test]
fn transcripts() {
    for vector in vectors("transcripts") {
        let params = &vector["params"];
        let files = params["artifacts"]["files"].as_array().unwrap().iter();
        let transcript = Transcript {
            agent: text(&params["agent"]).into(),
            prompt: text(&params["prompt"]).into(),
            images: vec![],
            status: match text(&params["turn"]["status"]) {
                "completed" => Status::Completed,
                "failed" => Status::Failed,
                _ => Status::Interrupted,
            },
            exit_code: params["turn"]["exitCode"].as_i64().map(|code| code as i32),
            stdout: text(&params["stdout"]).into(),
            stderr: text(&params["stderr"]).into(),
            files: files
                .map(|file| Artifact {
                    path: text(&file["path"]).into(),
                    digest: text(&file["digest"]).into(),
                })
                .collect(),
            diff: optional(&params["artifacts"]["diff"]),
        };
        assert_eq!(
            Component::embedded()
                .unwrap()
                .transcript_digest(&transcript)
                .unwrap(),
            text(&vector["expected"]),
            "{}",
            vector["name"]
        );
    }
}

#[test]
fn refs() {
    for vector in vectors("refs") {
        assert_eq!(
            Component::embedded()
                .unwrap()
                .extract_digest(text(&vector["ref"]))
                .unwrap(),
            optional(&vector["expected"])
        );
    }
}

#[test]
fn the_steps_kind_and_policy() {
    let step = Component::embedded().unwrap().describe().unwrap();
    assert_eq!(
        (&*step.kind, &*step.rollback_policy),
        ("run-agent", "native")
    );
}
