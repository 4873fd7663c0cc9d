//! Checkpoint and restore. Both answer 200 whatever happens, and tell the rest in a stream of
//! prose.

use std::time::{Duration, Instant};

use reqwest::{Method, Response};
use run_agent_sprite::{BackendError, BackendResult, Checkpoint, File};
use serde::Deserialize;
use serde_json::{Value, json};

use super::api::{Api, Failure, LONG, SHORT};
use super::files;

const RESTORE_LIMIT: Duration = Duration::from_secs(300);
/// How long a sprite must go on unchanged before a restore whose reply was lost counts as never
/// begun.
const UNBEGUN_AFTER: Duration = Duration::from_secs(3);
const RESTORE_ATTEMPTS: usize = 8;
const MAX_STREAM_BYTES: usize = 1 << 20;

#[derive(Deserialize)]
struct Listed {
    id: String,
    comment: Option<String>,
}

enum Ending {
    Complete(String),
    Error(String),
    /// The stream stopped with no last event. Whether it had any event at all.
    Unknown {
        begun: bool,
    },
}

async fn read_events(mut response: Response) -> Ending {
    let mut bytes = Vec::new();
    let mut ending = Ending::Unknown { begun: false };
    loop {
        let chunk = response.chunk().await;
        let last = !matches!(chunk, Ok(Some(_))) || bytes.len() > MAX_STREAM_BYTES;
        bytes.extend(chunk.ok().flatten().unwrap_or_default());
        let whole_lines = if last {
            bytes.len()
        } else {
            memchr::memrchr(b'\n', &bytes).unwrap_or(0)
        };
        for event in bytes[..whole_lines]
            .split(|&byte| byte == b'\n')
            .flat_map(serde_json::from_slice::<Value>)
        {
            let text = |key: &str| event[key].as_str().unwrap_or_default().to_owned();
            ending = match event["type"].as_str() {
                // The stream may stay open after this.
                Some("complete") => return Ending::Complete(text("data")),
                Some("error") => Ending::Error(text("error")),
                // An error with events after it was only advice.
                _ => Ending::Unknown { begun: true },
            };
        }
        bytes.drain(..whole_lines);
        if last {
            return ending;
        }
    }
}

fn number(id: &str) -> Option<u64> {
    id.strip_prefix('v')?.parse().ok()
}

async fn list(api: &Api, sprite: &str) -> BackendResult<Vec<Listed>> {
    api.get(&[sprite, "checkpoints"], &[]).await
}

pub async fn create(api: &Api, sprite: &str, comment: &str) -> BackendResult<String> {
    // A retry may add a second checkpoint of the same files, which does no harm.
    let said = api.retry(Some(sprite), async || {
        let response = api
            .send(
                api.request(Method::POST, &[sprite, "checkpoint"])
                    .json(&json!({ "comment": comment })),
                LONG,
            )
            .await?;
        match tokio::time::timeout(LONG, read_events(response)).await {
            Ok(Ending::Complete(text)) => Ok(Ok(text)),
            Ok(Ending::Error(text)) => Ok(Err(text)),
            Ok(Ending::Unknown { .. }) => Err(Failure::Transport(
                "the checkpoint's stream ended with no result".into(),
            )),
            Err(_) => Ok(Err("it did not finish in time".into())),
        }
    });
    let said = said
        .await?
        .map_err(|problem| BackendError::failed(format!("the checkpoint failed: {problem}")))?;
    let id = said
        .split(|c: char| !c.is_ascii_alphanumeric())
        .find(|word| number(word).is_some());
    let listed = list(api, sprite).await?;
    let confirmed = listed.into_iter().find(|listed| {
        Some(&*listed.id) == id && listed.comment.as_deref().unwrap_or_default() == comment
    });
    confirmed.map(|listed| listed.id).ok_or_else(|| {
        BackendError::failed(format!(
            "Sprites said `{said}`, but does not list that checkpoint"
        ))
    })
}

pub async fn restore(api: &Api, sprite: &str, checkpoint: &Checkpoint) -> BackendResult<String> {
    let is_wanted = |listed: &Listed| match checkpoint {
        Checkpoint::Id(id) => listed.id == *id,
        Checkpoint::Comment(comment) => listed.comment.as_ref() == Some(comment),
    };
    // `Current` is the live disk, and the times in the list cannot be trusted.
    let candidates = list(api, sprite)
        .await?
        .into_iter()
        .filter(|listed| listed.id != "Current" && is_wanted(listed));
    let id = candidates
        .max_by_key(|listed| number(&listed.id))
        .ok_or(BackendError::NoSuchCheckpoint)?
        .id;

    // No checkpoint holds this file, so its absence proves the restore.
    let marker = format!("/work/.restoring-{}", run_agent_base::id::random_name());
    files::write(api, sprite, &File::new(&marker, "")).await?;
    let restored = restore_until_proven(api, sprite, &id, &marker).await;
    if restored.is_err() {
        let _ = tokio::time::timeout(
            Duration::from_secs(5),
            files::write(api, sprite, &File::absent(&marker)),
        )
        .await;
    }
    restored.map(|()| id)
}

async fn restore_until_proven(
    api: &Api,
    sprite: &str,
    id: &str,
    marker: &str,
) -> BackendResult<()> {
    let mut errors = 0;
    for _ in 0..RESTORE_ATTEMPTS {
        // Only a refusal is retried here: two restores must never overlap.
        let started = api.retry(Some(sprite), async || {
            match api
                .send(
                    api.request(Method::POST, &[sprite, "checkpoints", id, "restore"]),
                    LONG,
                )
                .await
            {
                Err(failure) if failure.is_uncertain() => Ok(None),
                response => response.map(Some),
            }
        });
        let marker_gone = async {
            tokio::time::sleep(UNBEGUN_AFTER).await;
            wait_until_gone(api, sprite, marker, RESTORE_LIMIT).await
        };
        let ending = match started.await? {
            None => Ending::Unknown { begun: false },
            // The stream can hang open after the work is done.
            Some(response) => tokio::select! {
                ending = read_events(response) => ending,
                gone = marker_gone => return gone.and_then(proven),
            },
        };
        match ending {
            Ending::Error(text) if text.contains("checkpoint not found") => {
                return Err(BackendError::NoSuchCheckpoint);
            }
            // It has ended, so another can start. A sprite has been left unable to start by one.
            Ending::Error(_) if errors < 2 => errors += 1,
            Ending::Error(text) => {
                return Err(BackendError::failed(format!("the restore failed: {text}")));
            }
            Ending::Unknown { begun: false }
                if !wait_until_gone(api, sprite, marker, UNBEGUN_AFTER).await? => {}
            _ => {
                return wait_until_gone(api, sprite, marker, SHORT * 2)
                    .await
                    .and_then(proven);
            }
        }
    }
    Err(BackendError::failed("the restore could not be started"))
}

fn proven(marker_is_gone: bool) -> BackendResult<()> {
    if marker_is_gone {
        Ok(())
    } else {
        Err(BackendError::failed(
            "the restore was accepted, but the sprite still has its old files",
        ))
    }
}

/// False once the sprite has answered with the marker for `patience`.
async fn wait_until_gone(
    api: &Api,
    sprite: &str,
    marker: &str,
    patience: Duration,
) -> BackendResult<bool> {
    let started = Instant::now();
    let mut present_since = None;
    for attempt in 0.. {
        match api
            .send(files::read_request(api, sprite, marker), SHORT)
            .await
        {
            Err(Failure::Status { status, body, .. })
                if status == 404 && body["path"].is_string() =>
            {
                break;
            }
            Ok(_) if present_since.get_or_insert_with(Instant::now).elapsed() > patience => {
                return Ok(false);
            }
            Ok(_) => {}
            Err(failure) if started.elapsed() > RESTORE_LIMIT => {
                return Err(BackendError::failed(format!(
                    "the sprite did not come back from its restore: {}",
                    failure.into_error()
                )));
            }
            Err(_) => {}
        }
        tokio::time::sleep(super::api::backoff(attempt.min(4))).await;
    }
    Ok(true)
}
