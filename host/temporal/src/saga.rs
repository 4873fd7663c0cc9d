//! Turns in order. When one fails, it and those before it are rolled back, newest first.

use std::time::Duration;

use serde::Deserialize;
use serde_json::{Value, json};
use temporalio_common::RetryPolicy;
use temporalio_macros::{workflow, workflow_methods};
use temporalio_sdk::{
    ActivityCancellationType, ActivityOptions, ApplicationFailure, WorkflowCancellationToken,
    WorkflowContext, WorkflowResult, WorkflowTermination,
};

use super::activities::Activities;
use super::payload::for_list;

/// A worker's own `--timeout` is what bounds a turn.
const LONGEST_ATTEMPT: Duration = Duration::from_secs(7 * 24 * 60 * 60);

#[derive(Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
struct Input {
    /// Each is `run`'s input, and may name a `taskQueue`.
    steps: Vec<Value>,
    heartbeat_seconds: Option<u64>,
    attempts: Option<u32>,
    /// How long a step or a rollback waits for a worker.
    wait_seconds: Option<u64>,
}

impl Input {
    fn options(&self, activity_id: String, queue: &Value, cancellable: bool) -> ActivityOptions {
        ActivityOptions::with_start_to_close_timeout(LONGEST_ATTEMPT)
            .activity_id(activity_id)
            .maybe_task_queue(queue.as_str().map(String::from))
            .schedule_to_start_timeout(Duration::from_secs(
                self.wait_seconds.unwrap_or(24 * 60 * 60),
            ))
            .heartbeat_timeout(Duration::from_secs(self.heartbeat_seconds.unwrap_or(30)))
            .retry_policy(
                RetryPolicy::builder()
                    .maximum_attempts(self.attempts.unwrap_or(5))
                    .build(),
            )
            // Or a rollback could start while the agent still runs.
            .cancellation_type(ActivityCancellationType::WaitCancellationCompleted)
            .maybe_cancellation_token((!cancellable).then(WorkflowCancellationToken::new))
            .build()
    }
}

fn failure(kind: &str, message: String, details: Value) -> ApplicationFailure {
    ApplicationFailure::builder(message)
        .type_name(kind.to_owned())
        .non_retryable(true)
        .details(details)
        .build()
}

fn causes(error: &(dyn std::error::Error + 'static)) -> String {
    std::iter::successors(Some(error), |error| error.source())
        .last()
        .map(ToString::to_string)
        .unwrap_or_default()
}

#[workflow]
#[derive(Default)]
pub struct Saga;

#[workflow_methods]
impl Saga {
    #[run(name = "saga")]
    pub async fn run(context: &mut WorkflowContext<Self>, input: Value) -> WorkflowResult<Value> {
        let input: Input = serde_json::from_value(input)
            .map_err(|error| failure("Usage", format!("invalid saga: {error}"), Value::Null))?;
        // What `rollback` is given for each step that began.
        let mut begun: Vec<Value> = Vec::new();
        let mut problem = None;
        for (number, step) in (1..).zip(&input.steps) {
            let (id, sprite) = (
                format!("step-{number}"),
                &step["request"]["workspace"]["spriteName"],
            );
            // A local sprite stays on the machine that had it last.
            let queue = begun
                .iter()
                .rfind(|earlier| earlier["spriteId"] == *sprite)
                .map_or(&step["taskQueue"], |earlier| &earlier["taskQueue"])
                .clone();
            match context
                .execute_activity(
                    Activities::run,
                    step.clone(),
                    input.options(id.clone(), &queue, true),
                )
                .await
            {
                Ok(result) => {
                    let passed = result["turn"]["status"] == "completed"
                        && (result["check"].is_null() || result["check"]["exitCode"] == 0);
                    problem = (!passed).then(|| {
                        format!(
                            "step {number} did not succeed (turn {})",
                            result["id"].as_str().unwrap_or_default()
                        )
                    });
                    begun.push(result);
                }
                Err(error) => {
                    let cause = causes(&error);
                    begun.extend(sprite.is_string().then(
                        || json!({ "spriteId": sprite, "activityId": id, "taskQueue": queue }),
                    ));
                    problem = Some(format!("step {number} failed: {cause}"));
                }
            }
            if problem.is_some() {
                break;
            }
        }
        let Some(problem) = problem else {
            return Ok(json!({ "turns": for_list(&begun) }));
        };

        let mut failed_rollbacks = Vec::new();
        for (index, step) in begun.iter().enumerate().rev() {
            let options =
                input.options(format!("rollback-{}", index + 1), &step["taskQueue"], false);
            if let Err(error) = context
                .execute_activity(Activities::rollback, step.clone(), options)
                .await
            {
                failed_rollbacks.push(format!("step {}: {}", index + 1, causes(&error)));
            }
        }
        let details = json!({ "turns": for_list(&begun), "failedRollbacks": failed_rollbacks });
        Err(match &failed_rollbacks[..] {
            [] if context.cancellation_token().is_cancelled() => WorkflowTermination::cancelled(),
            [] => failure(
                "RolledBack",
                format!("{problem}; every step was rolled back"),
                details,
            )
            .into(),
            failed => failure(
                "RollbackFailed",
                format!(
                    "{problem}; and these rollbacks failed: {}",
                    failed.join("; ")
                ),
                details,
            )
            .into(),
        })
    }
}
