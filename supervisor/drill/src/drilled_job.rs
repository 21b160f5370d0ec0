//! The run that is drilled: how it is submitted, watched and stopped.
//!
//! A run that the drill submitted is owned by the drill's process, so it ends however that ends.

use std::sync::Arc;
use std::time::Duration;

use ringkeeper_client::{Client, Failure};
use ringkeeper_core::spec::JobSpec;
use ringkeeper_host::Home;
use ringkeeper_proto::operator::{Job, Receipt};
use tokio::sync::Mutex;
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

use crate::Config;
use crate::observe::output::OutputScanner;
use crate::observe::{JobView, Observer, POLL, controller, traffic};

/// Submits the job that is drilled. A drill submits it again after it has ended or hung.
pub trait Submitter {
    /// Prepares the cluster and submits the job, which must end with this process. A job that runs
    /// already is not started again.
    fn submit(&self, home: &Home) -> impl Future<Output = Result<Submitted, Failure>>;
}

/// A job that the controller has accepted.
pub struct Submitted {
    /// Its run, and whether that was running before.
    pub receipt: Receipt,
    /// The URLs of the cluster's etcd. There are none with the embedded store.
    pub etcd: Vec<String>,
}

/// One run, with the background tasks that report on it to the [`Observer`].
pub(crate) struct DrilledJob {
    pub receipt: Receipt,
    pub output: Arc<Mutex<OutputScanner>>,
    observer: Observer,
    watchers: JoinSet<()>,
}

impl DrilledJob {
    pub async fn watch(config: &Config, receipt: Receipt, observer: &Observer) -> Self {
        let (run, counts_steps) = (receipt.run, config.spec.serve.is_none());
        observer.change(|view, _| view.begin(run));
        // Whether a killed controller comes back is for the product to show, so this starts none.
        let client = Client::new(config.client.home());
        let output = Arc::new(Mutex::new(OutputScanner::open(&client, run, observer).await));
        let (mut watchers, scanner) = (JoinSet::new(), output.clone());
        watchers.spawn(controller::follow(client.follow(run), observer.clone()));
        watchers.spawn(controller::poll(
            config.client.clone(),
            run,
            counts_steps,
            observer.clone(),
        ));
        watchers.spawn(async move {
            loop {
                scanner.lock().await.scan().await;
                sleep(2 * POLL).await;
            }
        });
        Self { receipt, output, observer: observer.clone(), watchers }
    }

    /// Starts the drill's own requests to a job that serves.
    pub fn drive_traffic(&mut self, home: &Home, spec: &JobSpec) {
        for stream in 0..traffic::STREAMS {
            let (home, observer) = (home.clone(), self.observer.clone());
            let locate = move |view: &JobView| traffic::gateway(&home, view);
            self.watchers.spawn(traffic::drive(locate, traffic::api_key(spec), stream, observer));
        }
    }

    /// Stops the run if the drill started it, and scans the rest of its output. It returns false if
    /// the run should have ended within `limit`, and has not.
    pub async fn end(mut self, client: &Client, limit: Duration) -> bool {
        self.watchers.shutdown().await;
        let Receipt { run, existing } = self.receipt;
        let stop = async {
            // A lone controller exits after its last job, so the run is followed from before.
            let mut updates = client.follow(run);
            let job = updates.until(|_| true).await?;
            if job.has_ended() {
                return Ok(job);
            }
            client.stop(run, "it was interrupted").await?;
            updates.until(Job::has_ended).await
        };
        let is_done = existing
            || self.observer.read(|view| view.job.has_ended())
            || timeout(limit, stop).await.is_ok_and(|ended| ended.is_ok());
        self.output.lock().await.scan().await;
        is_done
    }
}
