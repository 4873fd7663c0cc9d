//! Keeping results under Temporal's limit of 2 MB on a payload, past which a workflow fails. The
//! whole result stays in the worker's store, where `run-agent show` finds it by the turn's id.

use serde_json::{Value, json};

const MOST_FILES_LISTED: usize = 200;
const MAX_ANSWER_BYTES: usize = 32 << 10;
const MAX_RESULT_BYTES: usize = 256 << 10;
const MAX_LIST_BYTES: usize = 1 << 20;

/// A turn's result as an activity gives it.
pub fn for_history(mut result: Value, own_queue: Option<&str>) -> Value {
    result["artifacts"]
        .as_object_mut()
        .map(|artifacts| artifacts.remove("diff"));
    if let Some(Value::Array(files)) = result.pointer_mut("/changes/files") {
        files.truncate(MOST_FILES_LISTED);
    }
    if let Value::String(answer) = &mut result["answer"] {
        answer.truncate(answer.floor_char_boundary(MAX_ANSWER_BYTES));
    }
    result["taskQueue"] = own_queue.into();
    if result.to_string().len() > MAX_RESULT_BYTES {
        return reference_to(&result);
    }
    result
}

/// The turns of a saga, which together may be too large though none is alone.
pub fn for_list(results: &[Value]) -> Vec<Value> {
    let total: usize = results.iter().map(|result| result.to_string().len()).sum();
    let fit = |result: &Value| match &result["id"] {
        Value::String(_) if total > MAX_LIST_BYTES => reference_to(result),
        _ => result.clone(),
    };
    results.iter().map(fit).collect()
}

/// What finds the turn, says how it ended, and can roll it back. No field of it is long.
fn reference_to(result: &Value) -> Value {
    let check = (!result["check"].is_null()).then(|| {
        json!({ "exitCode": result["check"]["exitCode"], "stopped": result["check"]["stopped"] })
    });
    let mut reference =
        json!({ "byReference": true, "check": check, "artifacts": { "files": [] } });
    for key in [
        "id",
        "backend",
        "taskQueue",
        "spriteId",
        "checkpointId",
        "turn",
        "stopped",
        "provenance",
        "attestationRef",
    ] {
        reference[key] = result[key].clone();
    }
    reference
}
