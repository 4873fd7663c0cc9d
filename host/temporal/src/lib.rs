//! Durable turns on Temporal: the `run` and `rollback` activities, and the `saga` workflow.

mod activities;
mod payload;
mod saga;

use std::sync::Arc;
use std::time::Duration;

use activities::{Activities, Shared};
use run_agent_base::error::{Error, Result};
use run_agent_base::id::Id;
use run_agent_runner::Context;
use run_agent_runner::turn::{Control, Options};
use temporalio_client::envconfig::LoadClientConfigProfileOptions;
use temporalio_client::{Client, ClientOptions, Connection};
use temporalio_sdk::runtime::worker_tuner::{FixedSizeSlotSupplier, TunerHolder};
use temporalio_sdk::{Runtime, Worker, WorkerOptions};

pub struct Settings {
    pub address: Option<String>,
    pub namespace: Option<String>,
    pub task_queue: String,
    pub jobs: usize,
}

/// Works until `stop` is cancelled. Every turn gets `options`, so no secret travels in a request.
pub fn work(
    runner: Context,
    options: Options,
    settings: &Settings,
    stop: &Control,
    say: &dyn Fn(&str),
) -> Result<()> {
    // Local sprites exist on one machine, which therefore also listens on a queue of its own.
    let machine = (
        rustix::system::uname().nodename().to_owned(),
        std::fs::read("/etc/machine-id").ok(),
        runner.home().to_owned(),
    );
    let own_queue = runner.workspace.is_private().then(|| {
        format!(
            "{}@{}",
            settings.task_queue,
            Id::of(format!("{machine:?}")).short()
        )
    });
    let shared = Arc::new(Shared {
        runner,
        options,
        own_queue,
        stop: stop.clone(),
    });
    let served = tokio::runtime::Builder::new_multi_thread()
        .enable_all()
        .build()
        .map_err(Into::into)
        .and_then(|runtime| runtime.block_on(serve(shared, settings, say)));
    served.map_err(|error| Error::Service {
        service: "Temporal",
        problem: error.to_string(),
    })
}

async fn serve(
    shared: Arc<Shared>,
    settings: &Settings,
    say: &dyn Fn(&str),
) -> Result<(), Box<dyn std::error::Error>> {
    run_agent_gate::install_tls();
    let runtime = Runtime::from_current_tokio(Default::default())?;
    let (mut connection, mut client) =
        ClientOptions::load_from_config(LoadClientConfigProfileOptions::default())?;
    if let Some(address) = &settings.address {
        let scheme = if address.contains("://") {
            String::new()
        } else {
            format!("{}://", connection.target.scheme())
        };
        connection.target = format!("{scheme}{address}").parse()?;
    }
    client.namespace = settings.namespace.clone().unwrap_or(client.namespace);
    let client = Client::new(Connection::connect(connection).await?, client)?;

    let mut workers = Vec::new();
    for queue in [&settings.task_queue].into_iter().chain(&shared.own_queue) {
        let slots = FixedSizeSlotSupplier::new;
        let tuner = TunerHolder::builder()
            .activity_task_slot_supplier(slots(settings.jobs))
            .workflow_task_slot_supplier(slots(100));
        let tuner = tuner
            .local_activity_task_slot_supplier(slots(1))
            .nexus_task_slot_supplier(slots(1))
            .build();
        let options = WorkerOptions::new(queue)
            .register_workflow::<saga::Saga>()?
            .register_activities(Activities(shared.clone()));
        // Heartbeats are also how a cancellation arrives.
        let options = options
            .tuner(tuner)
            .max_heartbeat_throttle_interval(Duration::from_secs(2))
            .default_heartbeat_throttle_interval(Duration::from_secs(2));
        workers.push(Worker::new(&runtime, client.clone(), options.build())?);
        say(&format!("Working on the task queue `{queue}`"));
    }
    let shutdowns: Vec<_> = workers.iter().map(Worker::shutdown_handle).collect();
    let watch = async {
        while !shared.stop.is_cancelled() {
            tokio::time::sleep(Duration::from_millis(100)).await;
        }
        shutdowns.iter().for_each(|shut_down| shut_down());
        std::future::pending().await
    };
    let work = futures_util::future::try_join_all(workers.iter_mut().map(Worker::run));
    tokio::select! {
        () = watch => Ok(()),
        ran = work => Ok(ran.map(drop)?),
    }
}
