//! Checkpoint and restore, with the service's own words.

use std::time::Duration;

use axum::Json;
use axum::extract::{Path, State};
use axum::http::StatusCode;
use axum::response::IntoResponse;
use bytes::Bytes;
use futures_util::{StreamExt, stream};
use run_agent_sprite::{Backend, BackendError, Checkpoint};
use run_agent_store::checkpoints;
use serde_json::{Value, json};

use super::{Emulator, Misbehaviour, Refusal, Reply, Shared, blocking, events, timestamp_of};

fn line(kind: &str, data: impl ToString) -> Value {
    json!({ "type": kind, (if kind == "error" { "error" } else { "data" }): data.to_string() })
}

/// Newest first, after the live disk.
fn listed(emulator: &Emulator, name: &str) -> Reply<Vec<Value>> {
    let entry = |id: &str, time: i64| {
        json!({
            "id": id,
            "create_time": timestamp_of(time),
            "is_auto": false,
        })
    };
    let created = emulator.record(name)?.used;
    let saved = checkpoints::of(&emulator.store, name)?
        .into_iter()
        .map(|saved| {
            let mut entry = entry(&saved.id, saved.time);
            if !saved.comment.is_empty() {
                entry["comment"] = saved.comment.into();
            }
            entry
        });
    Ok([entry("Current", created)]
        .into_iter()
        .chain(saved)
        .collect())
}

pub async fn list(State(emulator): Shared, Path(name): Path<String>) -> Reply<Json<Vec<Value>>> {
    listed(&emulator, &name).map(Json)
}

pub async fn get(State(emulator): Shared, Path((name, id)): Path<(String, String)>) -> Reply {
    let found = listed(&emulator, &name)?
        .into_iter()
        .find(|entry| entry["id"] == id);
    Ok(found.map_or_else(
        || (StatusCode::INTERNAL_SERVER_ERROR, "checkpoint not found").into_response(),
        |entry| Json(entry).into_response(),
    ))
}

pub async fn create(State(emulator): Shared, Path(name): Path<String>, body: Bytes) -> Reply {
    emulator.record(&name)?;
    let comment = super::text_field(&body, "comment");
    let mut lines = vec![line("info", "Creating checkpoint...")];
    match blocking(&emulator, move |emulator| {
        Ok(emulator.local.checkpoint(&name, &comment))
    })
    .await?
    {
        Ok(id) => lines.extend([
            line("info", "Checkpoint created successfully"),
            line("info", "\nCheckpoint Details:"),
            line("info", format!("  ID: {id}")),
            line("info", format!("  Path: checkpoints/{id}")),
            line("complete", format!("Checkpoint {id} created successfully")),
        ]),
        Err(error) => lines.push(line(
            "error",
            format!("Failed to create checkpoint: {error}"),
        )),
    }
    Ok(events(stream::iter(lines)))
}

pub async fn restore(State(emulator): Shared, Path((name, id)): Path<(String, String)>) -> Reply {
    emulator.record(&name)?;
    let begun = line("info", format!("Restoring from checkpoint {id}..."));
    let done = [
        begun.clone(),
        line("info", "Container components started successfully"),
        line("complete", format!("Restore from {id} complete")),
    ];
    let failed = |why: &str| {
        Ok(events(stream::iter([
            begun.clone(),
            line("error", format!("Failed to restore checkpoint: {why}")),
        ])))
    };
    let misbehaviours = &emulator.misbehaviours;
    if misbehaviours.strikes(Misbehaviour::F5, 2) {
        return failed("failed to start overlay service tree");
    }
    let is_known = listed(&emulator, &name)?[1..]
        .iter()
        .any(|entry| entry["id"] == id);
    let restore = move |emulator: &Emulator| {
        Ok::<_, Refusal>(emulator.local.restore(&name, &Checkpoint::Id(id)))
    };
    if is_known && misbehaviours.has(Misbehaviour::F4) {
        let emulator = emulator.clone();
        tokio::spawn(async move {
            tokio::time::sleep(Duration::from_millis(400)).await;
            let _ = blocking(&emulator, restore).await;
        });
        return Ok(events(stream::iter(done)));
    }
    match blocking(&emulator, restore).await? {
        Ok(_) if misbehaviours.has(Misbehaviour::F5) => {
            misbehaviours.go_down(Duration::from_millis(3500));
            Ok(events(stream::iter([begun]).chain(stream::pending())))
        }
        Ok(_) => Ok(events(stream::iter(done))),
        Err(BackendError::NoSuchCheckpoint) => failed("checkpoint not found"),
        Err(error) => failed(&error.to_string()),
    }
}
