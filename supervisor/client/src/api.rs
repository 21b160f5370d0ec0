//! The typed calls of the controller's API, and the one policy by which they are repeated.

use std::error::Error;
use std::sync::Arc;
use std::time::{Duration, Instant};

use backon::{BackoffBuilder, ExponentialBuilder};
use ringkeeper_host::process::Identity;
use ringkeeper_host::{Home, Lock, program};
use ringkeeper_proto::machines::machines_client::MachinesClient;
use ringkeeper_proto::machines::{Invitation, InviteRequest};
use ringkeeper_proto::operator::operator_client::OperatorClient;
use ringkeeper_proto::operator::{
    DescribeRequest, Description, HoldRequest, Incident, IncidentsRequest, NodeRequest, Owner,
    Receipt, Status, StatusRequest, StopRequest, Submission,
};
use ringkeeper_proto::{local, millis};
use tokio::time::{sleep, timeout};
use tonic::transport::Channel;
use tonic::{Code, Response};

use crate::job::LoadedJob;
use crate::{Failure, LocalController};

/// How often a command that waits for a change asks again.
pub const POLL: Duration = Duration::from_millis(10);
/// How long a call that needs a leader is repeated.
const CALL_TIMEOUT: Duration = Duration::from_secs(15);
/// How long a query waits for a leader before it reads the stored record.
const QUERY_TIMEOUT: Duration = Duration::from_secs(3);
const START_INTERVAL: Duration = Duration::from_millis(500);

type Reply<T> = Result<Response<T>, tonic::Status>;

/// The answer to a query, and where it came from.
#[derive(Clone, Debug, PartialEq)]
pub enum Answer<T> {
    /// The leading controller gave it.
    Live(T),
    /// No controller answered, so it was read from the store. It says nothing of what runs now.
    Recorded(T),
}

impl<T> Answer<T> {
    /// The answer, if the leading controller gave it.
    pub fn live(self) -> Option<T> {
        if let Self::Live(answer) = self { Some(answer) } else { None }
    }

    /// The answer, for a caller to whom the stored record is as good.
    pub fn live_or_recorded(self) -> T {
        let (Self::Live(answer) | Self::Recorded(answer)) = self;
        answer
    }
}

/// A client of the controller of one home. It is cheap to make and to clone.
#[derive(Clone)]
pub struct Client {
    home: Home,
    local: Option<Arc<dyn LocalController>>,
}

impl Client {
    /// A client that starts no controller and reads no store, so all of its answers are live.
    pub fn new(home: &Home) -> Self {
        Self { home: home.clone(), local: None }
    }

    /// A client that starts the `local` controller for calls, and reads its record for queries.
    pub fn with_local(home: &Home, local: impl LocalController + 'static) -> Self {
        Self { home: home.clone(), local: Some(Arc::new(local)) }
    }

    /// The home whose controller this client calls.
    pub fn home(&self) -> &Home {
        &self.home
    }

    /// The nodes and the newest run of each job, or `all_runs`. It starts no controller.
    pub async fn status(&self, all_runs: bool) -> Result<Answer<Status>, Failure> {
        let call = |it| async move { operator(it).get_status(StatusRequest { all_runs }).await };
        self.query(call, |local| local.status(all_runs)).await
    }

    /// The nodes and the newest run of each job, from the leader and never from the record.
    pub async fn live_status(&self) -> Result<Status, Failure> {
        self.call(|it| async { operator(it).get_status(StatusRequest::default()).await }).await
    }

    /// Why the leader's store takes no commits, if a leader answers and that is so.
    pub async fn store_error(&self) -> Option<String> {
        self.status(false).await.ok()?.live()?.controller?.store_error
    }

    /// Every incident that is remembered, oldest first. It starts no controller.
    pub async fn incidents(&self) -> Result<Answer<Vec<Incident>>, Failure> {
        let call = |it| async {
            Ok(operator(it).list_incidents(IncidentsRequest {}).await?.map(|it| it.incidents))
        };
        self.query(call, |local| local.incidents()).await
    }

    /// What a run was asked to do. It starts no controller.
    pub async fn describe(&self, run: u64) -> Result<Answer<Description>, Failure> {
        let call = |it| async move { operator(it).describe(DescribeRequest { run }).await };
        self.query(call, |local| local.describe(run)).await
    }

    /// Submits a job from this `machine`. Unless it is detached, it ends with this process.
    pub async fn submit(
        &self,
        job: &LoadedJob,
        machine: &str,
        is_detached: bool,
    ) -> Result<Receipt, Failure> {
        let us = Identity::of(std::process::id()).filter(|_| !is_detached);
        let submission = Submission {
            path: job.context.path.clone(),
            text: job.file.text().into(),
            vars: job.context.vars.clone(),
            env: program::inheritable_variables(),
            owner: us.map(|it| Owner {
                boot_id: it.boot_id,
                pid: it.pid,
                start_ticks: it.start_ticks,
            }),
            machine: machine.into(),
            checkpoints: job.context.checkpoints.clone(),
        };
        self.call(|it| async { operator(it).submit(submission.clone()).await }).await
    }

    /// Orders a run to stop. It returns once the order is stored, and not once the run has ended.
    pub async fn stop(&self, run: u64, reason: &str) -> Result<(), Failure> {
        let request = || StopRequest { run, reason: reason.into() };
        self.call(|it| async { operator(it).stop(request()).await }).await.map(drop)
    }

    /// Suspends a run's verdicts for `duration`. Zero ends a hold.
    pub async fn hold(&self, run: u64, duration: Duration) -> Result<(), Failure> {
        let request = HoldRequest { run, duration_ms: millis(duration) };
        self.call(|it| async move { operator(it).hold(request).await }).await.map(drop)
    }

    /// Has jobs move off a node, and places no more there.
    pub async fn drain(&self, node: &str) -> Result<(), Failure> {
        self.call(|it| async { operator(it).drain(about(node)).await }).await.map(drop)
    }

    /// Ends a node's drain or quarantine.
    pub async fn reinstate(&self, node: &str) -> Result<(), Failure> {
        self.call(|it| async { operator(it).reinstate(about(node)).await }).await.map(drop)
    }

    /// Drops a node that is gone for good from the record.
    pub async fn forget(&self, node: &str) -> Result<(), Failure> {
        self.call(|it| async { operator(it).forget(about(node)).await }).await.map(drop)
    }

    /// Makes the address and token with which machines may join for `lifetime`.
    pub async fn invite(&self, lifetime: Duration) -> Result<Invitation, Failure> {
        let request = InviteRequest { expires_in_ms: millis(lifetime) };
        self.call(|it| async move { MachinesClient::new(it).invite(request).await }).await
    }

    /// Calls the leader, and starts the local controller if need be. The call may be made twice.
    pub(crate) async fn call<T, F>(&self, call: impl Fn(Channel) -> F) -> Result<T, Failure>
    where
        F: Future<Output = Reply<T>>,
    {
        let began = Instant::now();
        let mut next_start = began;
        let start_controller = || match &self.local {
            Some(local) if Instant::now() >= next_start && !self.has_controller() => {
                next_start = Instant::now() + START_INTERVAL;
                local.start(began.elapsed())
            }
            _ => Ok(()),
        };
        self.repeat(CALL_TIMEOUT, call, start_controller).await
    }

    /// Asks the leader, or reads the record if there is one and no leader answers.
    async fn query<'a, T, F, R>(
        &'a self,
        call: impl Fn(Channel) -> F,
        read: impl FnOnce(&'a dyn LocalController) -> R,
    ) -> Result<Answer<T>, Failure>
    where
        F: Future<Output = Reply<T>>,
        R: Future<Output = Result<T, Failure>>,
    {
        if let Some(local) = &self.local
            && local.has_record()?
        {
            match timeout(QUERY_TIMEOUT, call(self.channel())).await {
                Ok(Ok(response)) => return Ok(Answer::Live(response.into_inner())),
                Ok(Err(it)) if it.code() == Code::PermissionDenied => return Err(refused(&it)),
                _ => {}
            }
            return read(&**local).await.map(Answer::Recorded);
        }
        match self.repeat(QUERY_TIMEOUT, call, || Ok(())).await {
            Err(_) if !self.has_controller() => Err(Failure::failed(
                "this machine's daemons are not running\nStart them with `supervisor join`.",
            )),
            answer => answer.map(Answer::Live),
        }
    }

    /// Repeats a call, with `remedy` between the attempts, for as long as its failure may pass.
    pub(crate) async fn repeat<T, F>(
        &self,
        limit: Duration,
        call: impl Fn(Channel) -> F,
        mut remedy: impl FnMut() -> Result<(), Failure>,
    ) -> Result<T, Failure>
    where
        F: Future<Output = Reply<T>>,
    {
        let log = self.home.daemon_log("controller");
        let mut obstacle = format!("the controller does not answer\nSee {}.", log.display());
        let backoff = ExponentialBuilder::new().with_min_delay(POLL / 4).with_max_delay(POLL);
        let mut pauses = backoff.with_jitter().without_max_times().build();
        let attempts = async {
            loop {
                let status = match call(self.channel()).await {
                    Ok(response) => return Ok(response.into_inner()),
                    Err(status) => status,
                };
                match status.code() {
                    Code::InvalidArgument | Code::FailedPrecondition => {
                        return Err(Failure::bad_input(status.message()));
                    }
                    Code::DataLoss | Code::OutOfRange | Code::NotFound => {
                        return Err(Failure::failed(status.message()));
                    }
                    Code::PermissionDenied => return Err(refused(&status)),
                    Code::Unimplemented => return Err(Failure::failed(OLD_LEADER)),
                    // A status with a source comes from our own transport, and explains nothing.
                    Code::Aborted | Code::Unavailable if status.source().is_none() => {
                        obstacle = status.message().into();
                    }
                    _ => {}
                }
                remedy()?;
                sleep(pauses.next().unwrap_or(POLL)).await;
            }
        };
        let answer = timeout(limit, attempts).await;
        answer.unwrap_or_else(|_| Err(Failure::failed(obstacle)))
    }

    fn has_controller(&self) -> bool {
        Lock::is_held(&self.home.controller_lock())
    }

    fn channel(&self) -> Channel {
        local::channel(&self.home.controller_socket())
    }
}

const OLD_LEADER: &str = "the leading controller is of an older release, which cannot do this\n\
                          Upgrade its machine, which `supervisor status` names.";

pub(crate) fn operator(channel: Channel) -> OperatorClient<Channel> {
    OperatorClient::new(channel).max_decoding_message_size(usize::MAX)
}

fn about(node: &str) -> NodeRequest {
    NodeRequest { node: node.into() }
}

fn refused(status: &tonic::Status) -> Failure {
    Failure::failed(format_args!(
        "the controller refused: {}\nRun this as that user, or set RINGKEEPER_HOME to your own.",
        status.message()
    ))
}
