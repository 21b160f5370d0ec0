//! Asks the home's controller, or reads its record when none runs.

use std::error::Error;
use std::time::{Duration, Instant};

use ringkeeper_control::{Record, is_live};
use ringkeeper_host::{Home, Lock};
use ringkeeper_proto::local;
use ringkeeper_proto::machines::machines_client::MachinesClient;
use ringkeeper_proto::machines::{Invitation, InviteRequest};
use ringkeeper_proto::operator::operator_client::OperatorClient;
use ringkeeper_proto::operator::{
    HoldRequest, Incident, IncidentsRequest, Job, NodeRequest, Status, StatusRequest, StopRequest,
};
use tokio::time::{sleep, timeout};
use tonic::transport::Channel;
use tonic::{Code, Response};

use crate::daemons;
use crate::failure::Failure;
use crate::machine::{Change, Settings};

const ANSWER_WITHIN: Duration = Duration::from_secs(15);
const LOOK_WITHIN: Duration = Duration::from_secs(3);
const READY_WITHIN: Duration = Duration::from_secs(30);
const START_AGAIN_EVERY: Duration = Duration::from_millis(500);
/// Where systemd should start the controller, it is given this long before we do.
const SERVICE_WITHIN: Duration = Duration::from_secs(2);
pub const POLL: Duration = Duration::from_millis(10);

type Api = OperatorClient<Channel>;
type Answer<T> = Result<Response<T>, tonic::Status>;

pub struct Client<'a> {
    home: &'a Home,
}

impl<'a> Client<'a> {
    pub fn new(home: &'a Home) -> Self {
        Self { home }
    }

    pub async fn status(&self, all_runs: bool) -> Result<Status, Failure> {
        match self.look(async |api| api.get_status(StatusRequest { all_runs }).await).await? {
            Some(status) => Ok(status),
            None => Ok(self.record()?.status(all_runs).await?),
        }
    }

    /// From the leader, and never from the record.
    pub async fn live_status(&self) -> Result<Status, Failure> {
        self.call(async |api| api.get_status(StatusRequest::default()).await).await
    }

    /// If that cannot be told, ranks on this machine count as a yes.
    pub async fn has_live_jobs(&self) -> bool {
        match self.status(false).await {
            Ok(status) => !status.jobs.iter().all(Job::has_ended),
            Err(_) => Settings::load(self.home).is_ok_and(|settings| {
                let has_keepers = |node: &String| ringkeeper_node::has_keepers(self.home, node);
                daemons::any_runs(self.home, &settings) && settings.nodes().iter().any(has_keepers)
            }),
        }
    }

    pub async fn incidents(&self) -> Result<Vec<Incident>, Failure> {
        match self.look(async |api| api.list_incidents(IncidentsRequest {}).await).await? {
            Some(listed) => Ok(listed.incidents),
            None => Ok(self.record()?.incidents().await?),
        }
    }

    pub async fn stop(&self, run: u64, reason: &str) -> Result<(), Failure> {
        self.call(async |api| api.stop(StopRequest { run, reason: reason.into() }).await)
            .await
            .map(drop)
    }

    pub async fn hold(&self, run: u64, duration: Duration) -> Result<(), Failure> {
        let request = HoldRequest { run, duration_ms: duration.as_millis() as u64 };
        self.call(async |api| api.hold(request).await).await.map(drop)
    }

    pub async fn forget(&self, node: &str) -> Result<(), Failure> {
        self.call(async |api| api.forget(NodeRequest { node: node.into() }).await).await.map(drop)
    }

    pub async fn invite(&self, lifetime: Duration) -> Result<Invitation, Failure> {
        let request = InviteRequest { expires_in_ms: lifetime.as_millis() as u64 };
        self.call(async |_| MachinesClient::new(self.channel()).invite(request).await).await
    }

    /// Applies the change, and has the cluster forget the nodes that it does away with.
    pub async fn settle(&self, change: Change<'_>) -> Result<Settings, Failure> {
        let (mut gone, kept) = (change.old.nodes(), change.new.nodes());
        gone.retain(|it| !kept.contains(it) && change.old.store_name() == change.new.store_name());
        let settings = change.apply().await?;
        for node in gone {
            self.forget(&node).await?;
        }
        Ok(settings)
    }

    /// Starts this machine's daemons if need be, and waits until the leader hears its nodes.
    pub async fn await_own_nodes(&self) -> Result<(), Failure> {
        let started = Instant::now();
        for name in Settings::load(self.home)?.nodes() {
            loop {
                let nodes = self.live_status().await?.nodes;
                let pid = nodes.iter().find(|it| it.name == name && is_live(it)).map(|it| it.pid);
                let ours = Lock::holder(&self.home.node_lock(&name));
                if pid.is_some_and(|pid| ours.is_none_or(|ours| ours.pid == pid))
                    && Lock::is_held(&self.home.node_lock(&name))
                {
                    break;
                } else if started.elapsed() >= READY_WITHIN {
                    let log = self.home.daemon_log(&format!("node-{name}"));
                    let problem = format!("the controller does not hear the node {name}");
                    return Err(Failure::failed(format!("{problem}\nSee {}.", log.display())));
                }
                sleep(POLL).await;
            }
        }
        Ok(())
    }

    /// Calls the controller, starting one if need be. The call may be made more than once.
    pub async fn call<T>(&self, call: impl AsyncFn(&mut Api) -> Answer<T>) -> Result<T, Failure> {
        let settings = Settings::load(self.home)?;
        let mut next_start = Instant::now() + SERVICE_WITHIN * settings.has_service.into();
        self.insist(ANSWER_WITHIN, call, || {
            if Instant::now() >= next_start && !Lock::is_held(&self.home.controller_lock()) {
                self.home.create()?;
                // Whatever would keep a controller from its state is best said here.
                self.record()?;
                daemons::start_controller(self.home)?;
                next_start = Instant::now() + START_AGAIN_EVERY;
            }
            Ok(())
        })
        .await
    }

    /// With the last job, a lone machine's daemons go. Waiting for that lets a command promise
    /// that nothing is left.
    pub async fn await_retirement(&self) {
        let Some(settings) = Settings::load(self.home).ok().filter(|it| !it.stays()) else {
            return;
        };
        let retired = async {
            while daemons::any_runs(self.home, &settings) && !self.has_live_jobs().await {
                sleep(POLL).await;
            }
        };
        let _ = timeout(LOOK_WITHIN, retired).await;
    }

    pub fn channel(&self) -> Channel {
        local::channel(&self.home.controller_socket())
    }

    /// Asks a controller, and starts none. `None` if none answers and there is a record to read.
    async fn look<T>(
        &self,
        call: impl AsyncFn(&mut Api) -> Answer<T>,
    ) -> Result<Option<T>, Failure> {
        if Settings::load(self.home)?.is_relay() {
            return self.insist(LOOK_WITHIN, call, || Ok(())).await.map(Some).map_err(|failure| {
                match Lock::is_held(&self.home.controller_lock()) {
                    true => failure,
                    false => Failure::failed(
                        "this machine's daemons are not running\nStart them with `supervisor join`.",
                    ),
                }
            });
        }
        match timeout(LOOK_WITHIN, call(&mut self.api())).await {
            Ok(Ok(response)) => Ok(Some(response.into_inner())),
            Ok(Err(status)) if status.code() == Code::PermissionDenied => Err(refused(&status)),
            _ => Ok(None),
        }
    }

    /// Repeats the call, with `remedy` between, for as long as its failure may pass.
    async fn insist<T>(
        &self,
        limit: Duration,
        call: impl AsyncFn(&mut Api) -> Answer<T>,
        mut remedy: impl FnMut() -> Result<(), Failure>,
    ) -> Result<T, Failure> {
        let log = self.home.daemon_log("controller");
        let mut obstacle = format!("the controller does not answer\nSee {}.", log.display());
        let attempts = async {
            loop {
                match call(&mut self.api()).await.map_err(|status| (status.code(), status)) {
                    Ok(response) => return Ok(response.into_inner()),
                    Err((Code::InvalidArgument | Code::FailedPrecondition, status)) => {
                        return Err(Failure::bad_input(status.message()));
                    }
                    Err((Code::DataLoss | Code::OutOfRange, status)) => {
                        return Err(Failure::failed(status.message()));
                    }
                    Err((Code::PermissionDenied, status)) => return Err(refused(&status)),
                    // One with a source is our own transport's, and explains nothing.
                    Err((Code::Aborted | Code::Unavailable, it)) if it.source().is_none() => {
                        obstacle = it.message().into();
                    }
                    Err(_) => {}
                }
                remedy()?;
                sleep(POLL).await;
            }
        };
        let answer = timeout(limit, attempts).await;
        answer.unwrap_or_else(|_| Err(Failure::failed(obstacle)))
    }

    fn record(&self) -> Result<Record, Failure> {
        Ok(Record::open(self.home, Settings::load(self.home)?.etcd.as_ref())?)
    }

    fn api(&self) -> Api {
        Api::new(self.channel()).max_decoding_message_size(usize::MAX)
    }
}

fn refused(status: &tonic::Status) -> Failure {
    Failure::failed(format_args!(
        "the controller refused: {}\nRun this as that user, or set RINGKEEPER_HOME to your own.",
        status.message()
    ))
}

/// The jobs with that name, or all if none is given.
pub fn named(jobs: Vec<Job>, name: Option<&str>) -> Result<Vec<Job>, Failure> {
    let Some(name) = name else { return Ok(jobs) };
    let jobs: Vec<_> = jobs.into_iter().filter(|job| job.name == name).collect();
    if jobs.is_empty() {
        return Err(Failure::bad_input(format_args!(
            "there is no job named {name:?}\n`supervisor status` lists them."
        )));
    }
    Ok(jobs)
}
