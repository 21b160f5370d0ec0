//! The client that commands use, which starts this machine's daemons on demand, and the waits for
//! those daemons to come and go.

use std::time::{Duration, Instant};

use ringkeeper_client::{Client, Failure, LocalController, POLL, is_live};
use ringkeeper_control::Record;
use ringkeeper_host::{Home, Lock};
use ringkeeper_proto::operator::{Description, Incident, Job, Status};
use tokio::time::{sleep, timeout};

use crate::{Settings, SettingsError, daemons, damaged_state};

const READY_TIMEOUT: Duration = Duration::from_secs(30);
const EXIT_TIMEOUT: Duration = Duration::from_secs(3);
/// How long a command waits for systemd to start the controller before it starts one itself.
const SERVICE_GRACE: Duration = Duration::from_secs(2);

/// A client that starts this machine's controller for calls, and reads its record for queries.
pub fn client(home: &Home) -> Client {
    Client::with_local(home, OnDemand(home.clone()))
}

struct OnDemand(Home);

impl OnDemand {
    fn record(&self) -> Result<Record, Failure> {
        let settings = Settings::load(&self.0)?;
        damaged_state::check_not_truncated(&self.0, &settings)?;
        Ok(Record::open(&self.0, settings.etcd.as_ref())?)
    }
}

#[tonic::async_trait]
impl LocalController for OnDemand {
    fn start(&self, waited: Duration) -> Result<(), Failure> {
        if waited < SERVICE_GRACE && Settings::load(&self.0)?.has_service {
            return Ok(());
        }
        self.0.create()?;
        // A controller that cannot open its store would only say so in its log.
        self.record()?;
        Ok(daemons::start_controller(&self.0)?)
    }

    fn has_record(&self) -> Result<bool, Failure> {
        match Settings::load(&self.0) {
            // A controller that runs has its settings, and reading the record reports the damage.
            Err(SettingsError::Damaged { .. }) => Ok(true),
            settings => Ok(!settings?.is_relay()),
        }
    }

    async fn status(&self, all_runs: bool) -> Result<Status, Failure> {
        Ok(self.record()?.status(all_runs).await?)
    }

    async fn incidents(&self) -> Result<Vec<Incident>, Failure> {
        Ok(self.record()?.incidents().await?)
    }

    async fn describe(&self, run: u64) -> Result<Description, Failure> {
        Ok(self.record()?.describe(run).await?.unwrap_or_default())
    }
}

/// Whether any job has yet to end. If the cluster cannot say, ranks on this machine count as one.
pub async fn has_live_jobs(home: &Home) -> bool {
    match client(home).status(false).await {
        Ok(status) => !status.live_or_recorded().jobs.iter().all(Job::has_ended),
        Err(_) => Settings::load(home).is_ok_and(|settings| {
            let has_keepers = |node: &String| ringkeeper_node::has_keepers(home, node);
            daemons::any_runs(home, &settings) && settings.nodes().iter().any(has_keepers)
        }),
    }
}

/// Starts this machine's daemons if need be, and waits until the leader hears its nodes.
pub async fn await_own_nodes(home: &Home) -> Result<(), Failure> {
    let started = Instant::now();
    for name in Settings::load(home)?.nodes() {
        loop {
            let nodes = client(home).live_status().await?.nodes;
            let pid = nodes.iter().find(|it| it.name == name && is_live(it)).map(|it| it.pid);
            let ours = Lock::holder(&home.node_lock(&name));
            if pid.is_some_and(|pid| ours.is_none_or(|ours| ours.pid == pid))
                && Lock::is_held(&home.node_lock(&name))
            {
                break;
            } else if started.elapsed() >= READY_TIMEOUT {
                let log = home.daemon_log(&format!("node-{name}"));
                let problem = format!("the controller does not hear the node {name}");
                return Err(Failure::failed(format!("{problem}\nSee {}.", log.display())));
            }
            sleep(POLL).await;
        }
    }
    Ok(())
}

/// Waits for a lone machine's daemons to exit, as they do after the last job. A command can then
/// promise that nothing is left.
pub async fn await_retirement(home: &Home) {
    let Some(settings) = Settings::load(home).ok().filter(|it| !it.stays()) else { return };
    let retired = async {
        while daemons::any_runs(home, &settings) && !has_live_jobs(home).await {
            // A node daemon that is stopped would leave its ranks running.
            daemons::resume(home, &settings);
            sleep(POLL).await;
        }
    };
    let _ = timeout(EXIT_TIMEOUT, retired).await;
}
