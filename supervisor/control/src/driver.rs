//! The one task that owns the state machine: input, step, commit, and only then orders.

use std::time::{Duration, Instant};

use ringkeeper_core::spec::JobSpec;
use ringkeeper_core::{
    Cluster, Commit, Input, NodeName, Now, Origin, Refusal, RunId, Submitted, signal,
};
use ringkeeper_host::Home;
use ringkeeper_proto::gateway::Route;
use ringkeeper_proto::node::Orders;
use ringkeeper_proto::operator::{Controller, Status, Update};
use tokio::sync::{mpsc, oneshot, watch};
use tokio::time::{MissedTickBehavior, interval};

use crate::owners::Owners;
use crate::store::{Store, StoreError, Term};
use crate::subscribers::{Follower, Subscribers, followed};
use crate::{Config, wire};

const TICK: Duration = Duration::from_millis(100);
/// How long a new controller waits for the job that it was started for.
const FIRST_JOB_WITHIN: Duration = Duration::from_secs(2);
const REVIVE_EVERY: Duration = Duration::from_millis(500);
const FOLLOWED_INCIDENTS: usize = 100;

pub(crate) enum Request {
    Input(Input),
    AttachNode(signal::Report, watch::Sender<Orders>),
    AttachGateway(RunId, watch::Sender<Route>),
    Submit(Box<JobSpec>, Origin, oneshot::Sender<Result<Submitted, Rejection>>),
    Stop(RunId, String, oneshot::Sender<Result<(), Rejection>>),
    Status { all_runs: bool, reply: oneshot::Sender<Status> },
    Follow(RunId, mpsc::Sender<Update>),
}

pub(crate) enum Rejection {
    Refused(Refusal),
    StoreDown(String),
}

/// What the API holds of the driver.
#[derive(Clone)]
pub(crate) struct Handle {
    pub requests: mpsc::Sender<Request>,
    pub store: Store,
    pub home: Home,
}

pub(crate) struct Driver {
    config: Config,
    cluster: Cluster,
    store: Store,
    term: Term,
    store_error: Option<String>,
    requests: mpsc::Receiver<Request>,
    subscribers: Subscribers,
    owners: Owners,
    started: Instant,
    had_work: bool,
    last_revival: Option<Instant>,
}

impl Driver {
    pub async fn new(
        config: Config,
        store: Store,
        term: Term,
    ) -> Result<(Self, Handle), StoreError> {
        let (sender, requests) = mpsc::channel(1024);
        let handle = Handle { requests: sender, store: store.clone(), home: config.home.clone() };
        let driver = Self {
            config,
            cluster: Cluster::new(store.load().await?),
            store,
            term,
            store_error: None,
            requests,
            subscribers: Subscribers::default(),
            owners: Owners::default(),
            started: Instant::now(),
            had_work: false,
            last_revival: None,
        };
        Ok((driver, handle))
    }

    pub async fn run(mut self) {
        let mut ticks = interval(TICK);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        while !self.is_done() {
            let request = tokio::select! {
                Some(request) = self.requests.recv() => request,
                _ = ticks.tick() => {
                    self.revive_nodes();
                    Request::Input(Input::Tick)
                }
            };
            // First, so that ranks which end with their owner are not taken for a fault.
            for run in self.owners.orphans(self.cluster.live_jobs()) {
                self.step(Input::Stop { run, reason: "the command that started it ended".into() })
                    .await;
            }
            self.serve(request).await;
        }
        self.subscribers.retire_nodes();
    }

    /// A node that is not told to retire would start another controller, so it is waited for.
    fn is_done(&mut self) -> bool {
        self.had_work |= !self.cluster.is_idle();
        let is_settled = self.had_work && self.missing_nodes().next().is_none();
        self.cluster.is_idle() && (is_settled || self.started.elapsed() >= FIRST_JOB_WITHIN)
    }

    async fn serve(&mut self, request: Request) {
        match request {
            Request::Input(input) => self.step(input).await,
            Request::AttachNode(report, orders) => {
                tracing::info!(node = %report.name, pid = report.pid, "a node has attached");
                let node = report.name.clone();
                self.step(Input::Node(report)).await;
                orders.send_replace(wire::node::orders(&self.cluster, &node));
                self.subscribers.nodes.insert(node, orders);
            }
            Request::AttachGateway(run, routes) => {
                self.subscribers.gateways.push((run, routes));
                self.subscribers.send_orders(&self.cluster);
            }
            Request::Submit(spec, origin, reply) => {
                let _ = reply.send(self.submit(*spec, origin).await);
            }
            Request::Stop(run, reason, reply) => {
                self.step(Input::Stop { run, reason }).await;
                let _ = reply.send(self.check_store());
            }
            Request::Status { all_runs, reply } => {
                let controller =
                    Controller { pid: std::process::id(), store_error: self.store_error.clone() };
                let status = wire::operator::status(&self.cluster, all_runs);
                let _ = reply.send(Status { controller: Some(controller), ..status });
            }
            Request::Follow(run, updates) => self.follow(run, updates).await,
        }
    }

    async fn step(&mut self, input: Input) {
        let is_tick = matches!(input, Input::Tick);
        let now = Now { steady: self.started.elapsed(), wall: wire::wall_time() };
        match self.cluster.step(now, input) {
            Some(commit) => self.commit(commit).await,
            None if is_tick => self.subscribers.send_updates(&self.cluster, &[]),
            None => {}
        }
    }

    async fn commit(&mut self, commit: Commit) {
        // Ending ranks needs no commit, and so waits for no disk.
        self.subscribers.send_orders(&self.cluster);
        if let Err(error) = self.store.commit(self.term, commit.clone()).await {
            if self.store_error.replace(error.to_string()).is_none() {
                tracing::error!("{error}; running jobs go on, but nothing can be started");
            }
            return;
        }
        self.store_error = None;
        for job in &commit.jobs {
            tracing::info!(run = %job.run, epoch = %job.epoch, phase = ?job.phase, "committed");
        }
        for run in &commit.forgotten {
            let _ = std::fs::remove_dir_all(self.config.home.run_logs(run.0));
        }
        let incidents = commit.incidents.clone();
        self.cluster.committed(commit);
        self.subscribers.send_orders(&self.cluster);
        self.subscribers.send_updates(&self.cluster, &incidents);
    }

    async fn submit(&mut self, spec: JobSpec, origin: Origin) -> Result<Submitted, Rejection> {
        self.check_store()?;
        let submitted = self.cluster.submit(spec, origin).map_err(Rejection::Refused)?;
        self.step(Input::Tick).await;
        if let (Err(rejection), Submitted::New(run)) = (self.check_store(), submitted) {
            // Its submitter is told that it failed, so it must not start when the store is back.
            self.step(Input::Stop { run, reason: "it could not be stored".into() }).await;
            return Err(rejection);
        }
        Ok(submitted)
    }

    fn check_store(&self) -> Result<(), Rejection> {
        self.store_error.clone().map_or(Ok(()), |error| Err(Rejection::StoreDown(error)))
    }

    async fn follow(&mut self, run: RunId, updates: mpsc::Sender<Update>) {
        let Some(job) = followed(&self.cluster, run) else { return };
        self.had_work = true;
        let past = self.store.incidents(Some(run)).await.unwrap_or_default();
        let recent = &past[past.len().saturating_sub(FOLLOWED_INCIDENTS)..];
        let incidents = recent.iter().map(wire::operator::incident).collect();
        let _ = updates.try_send(Update { job: Some(job.clone()), incidents });
        self.subscribers.followers.push(Follower { run, updates, last_told: job });
    }

    fn missing_nodes(&self) -> impl Iterator<Item = &String> {
        let is_missing =
            |name: &&String| !self.subscribers.is_attached(&NodeName(name.to_string()));
        self.config.local_nodes.iter().filter(is_missing)
    }

    fn revive_nodes(&mut self) {
        if self.missing_nodes().next().is_some()
            && self.last_revival.is_none_or(|last| last.elapsed() >= REVIVE_EVERY)
        {
            self.last_revival = Some(Instant::now());
            self.missing_nodes().for_each(|node| (self.config.revive_node)(node));
        }
    }
}
