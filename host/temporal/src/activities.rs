//! The `run` and `rollback` activities. Both take and give JSON, for callers in any language.

use std::sync::Arc;
use std::time::Duration;

use run_agent_base::error::{Aftermath, Error, ErrorKind, Result};
use run_agent_base::id::Id;
use run_agent_runner::Context;
use run_agent_runner::rollback::{Rollback, RolledBack};
use run_agent_runner::turn::{Control, Options};
use run_agent_sprite::{BackendError, Network, NetworkRule};
use serde_json::{Value, json};
use temporalio_macros::activities;
use temporalio_sdk::ApplicationFailure;
use temporalio_sdk::activities::{ActivityContext, ActivityError};

use crate::payload::for_history;

const HEARTBEAT_EVERY: Duration = Duration::from_millis(500);

pub struct Shared {
    pub runner: Context,
    pub options: Options,
    /// The queue that only this machine listens on, if its sprites are local.
    pub own_queue: Option<String>,
    pub stop: Control,
}

pub struct Activities(pub Arc<Shared>);

/// A reused sprite's own network policy. It rides in the heartbeat, so that an attempt on another
/// machine can give it back.
type Carried = Option<Vec<NetworkRule>>;

#[activities]
impl Activities {
    /// Takes `{request, component?}`, and gives the turn's result. A failed turn is a result.
    #[activity(name = "run")]
    pub async fn run(
        self: Arc<Self>,
        context: ActivityContext,
        input: Value,
    ) -> Result<Value, ActivityError> {
        let shared = self.0.clone();
        let request = shared
            .runner
            .component()
            .and_then(|component| component.parse_request(input["request"].to_string().as_bytes()))
            .map_err(failure)?;
        let mut options = shared.options.clone();
        options.component = input["component"]
            .as_str()
            .map(Into::into)
            .or(options.component);

        let mut carried: Carried = context
            .heartbeat_details()
            .deserialize::<Carried>()
            .ok()
            .flatten()
            .flatten();
        if let Some(name) = request.sprite_name.clone() {
            let (shared, marker, retry, earlier) = (
                shared.clone(),
                marker(&context, &context.info().activity_id),
                context.info().attempt > 1,
                carried.clone(),
            );
            carried = beating(&context, &carried, &Control::default(), move || {
                shared.start_clean(&name, &marker, retry, earlier)
            })
            .await?;
        }
        let control = Control::default();
        let (steering, working) = (control.clone(), shared.clone());
        let run = move || {
            let turn =
                working
                    .runner
                    .turns()
                    .run_with(&request, &options, Arc::new(()), &steering)?;
            let _ = working.runner.collector().tidy();
            working.runner.queries().result_json(&turn)
        };
        let (stop, stopping) = (shared.stop.clone(), control.clone());
        let pass_on_stop = async {
            while !stop.is_cancelled() {
                tokio::time::sleep(HEARTBEAT_EVERY).await;
            }
            stopping.cancel();
            std::future::pending().await
        };
        let result = tokio::select! {
            result = beating(&context, &carried, &control, run) => result?,
            never = pass_on_stop => never,
        };
        match (
            result["stopped"] == "cancelled" || result["check"]["stopped"] == "cancelled",
            shared.stop.is_cancelled(),
        ) {
            (true, true) => Err(ActivityError::application(ApplicationFailure::new(
                "the worker was stopped",
            ))),
            (true, false) => Err(ActivityError::cancelled()),
            (false, _) => Ok(for_history(result, shared.own_queue.as_deref())),
        }
    }

    /// Takes `run`'s result; or `{spriteId, activityId}`, for a `run` of this workflow that gave
    /// none.
    #[activity(name = "rollback")]
    pub async fn rollback(
        self: Arc<Self>,
        context: ActivityContext,
        input: Value,
    ) -> Result<Value, ActivityError> {
        let shared = self.0.clone();
        if let Some(queue) = input["taskQueue"].as_str().filter(|queue| {
            input["activityId"].is_null() && Some(*queue) != shared.own_queue.as_deref()
        }) {
            return Err(ActivityError::application(ApplicationFailure::new(
                format!("the turn ran on another machine; use the task queue `{queue}`"),
            )));
        }
        let marker = input["activityId"].as_str().map(|id| marker(&context, id));
        let roll_back = move || match marker {
            Some(marker) => {
                shared.restore_marker(input["spriteId"].as_str().unwrap_or_default(), &marker)
            }
            None => shared.runner.rollbacks().rollback(
                Rollback::Result(
                    shared
                        .runner
                        .component()?
                        .parse_result(input.to_string().as_bytes())?
                        .into(),
                ),
                true,
            ),
        };
        Ok(json!(
            beating(&context, &None, &Control::default(), roll_back).await?
        ))
    }
}

/// The comment of the checkpoint that is taken before an activity's first attempt.
fn marker(context: &ActivityContext, activity_id: &str) -> String {
    let info = context.info();
    format!(
        "temporal-{}",
        Id::of(format!(
            "{:?} {activity_id}",
            info.workflow_run_id
                .as_ref()
                .or(info.activity_run_id.as_ref())
        ))
        .short()
    )
}

impl Shared {
    /// Undoes whatever an earlier attempt did to the sprite, and marks its state for a later one.
    fn start_clean(
        &self,
        sprite: &str,
        marker: &str,
        retry: bool,
        carried: Carried,
    ) -> Result<Carried> {
        let (backend, failed) = (&self.runner.backend, || Error::sprite("prepare", sprite));
        if !retry || self.restore_marker(sprite, marker)?.restored.is_none() {
            self.runner.named_sprites().checkpoint(sprite, marker)?;
        }
        match carried {
            _ if self.runner.capabilities.network != Network::Policy => Ok(None),
            Some(rules) => backend
                .set_network_policy(sprite, &rules)
                .map(|()| Some(rules))
                .map_err(failed()),
            None => backend.network_policy(sprite).map(Some).map_err(failed()),
        }
    }

    /// With no such checkpoint, no attempt got as far as changing anything.
    fn restore_marker(&self, sprite: &str, marker: &str) -> Result<RolledBack> {
        match self.runner.rollbacks().rollback(
            Rollback::Sprite {
                name: sprite.into(),
                comment: Some(marker.into()),
            },
            false,
        ) {
            Err(Error::Sprite {
                cause: BackendError::NoSuchCheckpoint,
                ..
            }) => Ok(RolledBack::default()),
            restored => restored,
        }
    }
}

/// Does blocking work while it heartbeats, and passes a cancellation on to `control`.
async fn beating<T: Send + 'static>(
    context: &ActivityContext,
    carried: &Carried,
    control: &Control,
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T, ActivityError> {
    let mut work = tokio::task::spawn_blocking(work);
    loop {
        // An empty heartbeat would hold back the first one that carries something.
        if carried.is_some() {
            context.record_heartbeat(carried.clone()).await?;
        }
        if let Ok(done) = tokio::time::timeout(HEARTBEAT_EVERY, &mut work).await {
            return done?.map_err(failure);
        }
        context.record_heartbeat(carried.clone()).await?;
        if context.is_cancelled() {
            control.cancel();
        }
    }
}

/// Bad input is not retried, and nor is a turn whose work is waiting in its sprite. A sprite that
/// is missing or busy may be another worker's, or soon free.
fn failure(error: Error) -> ActivityError {
    let is_final = match &error {
        Error::Sprite { cause, .. } => *cause == BackendError::NoSuchCheckpoint,
        Error::Broken(broken) => broken.aftermath == Aftermath::Kept,
        error => error.kind() != ErrorKind::Machine,
    };
    ActivityError::application(
        ApplicationFailure::builder(error.to_string())
            .type_name(format!("{:?}", error.kind()))
            .non_retryable(is_final)
            .build(),
    )
}
