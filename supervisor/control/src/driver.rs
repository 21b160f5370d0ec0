//! The one task that owns the state machine.
//!
//! It feeds each input to the core, commits what the core has decided, and only then sends orders.
//! It never waits for a disk or a peer.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use ringkeeper_core::spec::JobSpec;
use ringkeeper_core::{
    Ability, Cluster, Command, Commit, Input, NodeName, NodeSoftware, Now, Origin, RunId,
    SubmitError, Submitted, signal,
};
use ringkeeper_host::Ticker;
use ringkeeper_monitor::{ControllerEvent, Monitor};
use ringkeeper_proto::gateway::{GatewayState, Route};
use ringkeeper_proto::node::Orders;
use ringkeeper_proto::operator::{Status, Update};
use tokio::sync::{mpsc, oneshot, watch};

use crate::committer::Committer;
use crate::store::{Leadership, Store, StoreError};
use crate::subscribers::Subscribers;
use crate::wire::operator::{controller, live_status};
use crate::{Config, wire};

/// How often the core is given the time when nothing else happens.
pub(crate) const TICK: Duration = Duration::from_millis(100);
/// How long a new controller waits for the job that it was started for.
const FIRST_JOB_TIMEOUT: Duration = Duration::from_secs(2);

/// What the API asks of the driver.
pub(crate) enum Request {
    Input(Input),
    /// A node has opened its stream, and the channel takes its orders.
    AttachNode(signal::Report, NodeSoftware, watch::Sender<Orders>),
    /// A run's gateway has opened its stream, and the channel takes its route.
    AttachGateway(RunId, watch::Sender<Route>),
    /// A run's gateway has reported.
    Gateway(RunId, GatewayState),
    Submit(Box<JobSpec>, Origin, oneshot::Sender<Result<(Submitted, Confirmation), Rejection>>),
    Command(Command, oneshot::Sender<Confirmation>),
    Status {
        all_runs: bool,
        reply: oneshot::Sender<Status>,
    },
    Follow(RunId, oneshot::Sender<mpsc::Receiver<Update>>),
    /// Asks whether a node can run a task. The controller stays up while the answer is held.
    Task(NodeName, oneshot::Sender<Result<Arc<()>, String>>),
}

/// A channel that says when the store has taken a request's changes, or why it has not.
pub(crate) type Confirmation = oneshot::Receiver<Result<(), String>>;

/// Why a request was not carried out.
pub(crate) enum Rejection {
    Refused(SubmitError),
    StoreDown(String),
}

/// The API's way to reach the driver, and what it may read without the driver.
#[derive(Clone)]
pub(crate) struct Handle {
    pub requests: mpsc::Sender<Request>,
    pub store: Store,
    pub monitor: Monitor,
}

/// The leader's state for one term.
pub(crate) struct Driver {
    config: Config,
    cluster: Cluster,
    committer: Committer,
    /// The changes that the last step left unsaved.
    unsaved: Option<Commit>,
    leadership: watch::Receiver<Leadership>,
    requests: mpsc::Receiver<Request>,
    subscribers: Subscribers,
    monitor: Monitor,
    /// Each gateway's last report. Its traffic and warnings are only shown, so the core lacks them.
    gateways: BTreeMap<RunId, GatewayState>,
    /// Whether the monitor has been told that commits are failing.
    is_store_down: bool,
    started: Instant,
    /// Whether this driver has seen a job or a follower.
    had_work: bool,
    /// Each task under way holds a clone of this.
    tasks: Arc<()>,
}

impl Driver {
    /// Loads the stored state, for a controller that has just become the leader.
    pub async fn new(
        config: Config,
        store: Store,
        leadership: watch::Receiver<Leadership>,
        monitor: Monitor,
    ) -> Result<(Self, Handle), StoreError> {
        let (sender, requests) = mpsc::channel(1024);
        let handle = Handle { requests: sender, store: store.clone(), monitor: monitor.clone() };
        let term = leadership.borrow().term;
        let stored = store.load().await?;
        let live = stored.jobs.values().filter(|job| !job.has_ended());
        let (live, last_incident): (Vec<_>, _) =
            (live.map(|job| job.run).collect(), stored.last_incident);
        let cluster = Cluster::new(stored);
        let jobs = wire::operator::jobs(&cluster, &live);
        monitor.notify(ControllerEvent::TermStarted { jobs, last_incident });
        let driver = Self {
            config,
            cluster,
            committer: Committer::new(store, term),
            unsaved: None,
            leadership,
            requests,
            subscribers: Subscribers::new(term),
            monitor,
            gateways: BTreeMap::new(),
            is_store_down: false,
            started: Instant::now(),
            had_work: false,
            tasks: Arc::default(),
        };
        Ok((driver, handle))
    }

    /// Runs until no job is left, or until the store says that another controller leads.
    pub async fn run(mut self, ticks: Ticker) -> Result<(), StoreError> {
        self.step(Input::Tick);
        while self.config.stays || self.committer.is_busy() || !self.is_done() {
            tokio::select! {
                Some(request) = self.requests.recv() => self.serve(request),
                finished = self.committer.finished() => match finished {
                    Ok(commit) => self.act_on(commit),
                    Err(fenced @ StoreError::Fenced { .. }) => return Err(fenced),
                    Err(error) => if !std::mem::replace(&mut self.is_store_down, true) {
                        self.monitor.notify(ControllerEvent::StoreDown(error.to_string()));
                    },
                },
                () = ticks.tick() => {
                    self.step(Input::Tick);
                    self.subscribers.send_ras_queries(&self.cluster);
                    self.subscribers.send_updates(&self.cluster, &[]);
                }
            }
        }
        self.retire().await;
        Ok(())
    }

    /// Whether no job is left and the controller may exit.
    ///
    /// It first waits for every local node to attach, since a node that is never told to retire
    /// would start another controller.
    fn is_done(&mut self) -> bool {
        self.had_work |= !self.cluster.is_idle();
        let is_settled = self.had_work && self.missing_nodes().next().is_none();
        let is_idle = self.cluster.is_idle() && Arc::strong_count(&self.tasks) == 1;
        is_idle && (is_settled || self.started.elapsed() >= FIRST_JOB_TIMEOUT)
    }

    /// Forgets the nodes and tells them to exit. The next job may start fewer of them.
    async fn retire(mut self) {
        for node in self.cluster.node_statuses() {
            self.step(Input::Command(Command::Forget(node.name)));
        }
        while self.committer.is_busy()
            && let Ok(commit) = self.committer.finished().await
        {
            self.act_on(commit);
        }
        // This comes last, because a node that exits while the controller runs is restarted.
        self.subscribers.retire_nodes();
    }

    fn serve(&mut self, request: Request) {
        match request {
            Request::Input(input) => self.step(input),
            Request::AttachNode(report, software, orders) => {
                tracing::info!(node = %report.name, pid = report.pid, "a node has attached");
                let node = report.name.clone();
                self.cluster.set_software(node.clone(), software);
                self.cluster.attach(&report);
                self.step(Input::Node(report));
                self.subscribers.attach_node(&self.cluster, node, orders);
            }
            Request::AttachGateway(run, routes) => {
                self.subscribers.gateways.push((run, routes));
                self.subscribers.send_orders(&self.cluster);
            }
            Request::Gateway(run, state) => {
                self.gateways.insert(run, state.clone());
                self.gateways.retain(|run, _| self.cluster.route(*run).is_some());
                self.step(Input::Gateway(run, wire::gateway::state(state)));
            }
            Request::Submit(spec, origin, reply) => drop(reply.send(self.submit(*spec, origin))),
            Request::Command(command, reply) => {
                let _ = reply.send(self.committer.confirmation());
                self.step(Input::Command(command));
            }
            Request::Status { all_runs, reply } => {
                let controller = controller(&self.leadership.borrow(), self.committer.error());
                let _ =
                    reply.send(live_status(&self.cluster, controller, &self.gateways, all_runs));
            }
            Request::Task(node, reply) => {
                self.had_work = true;
                let can = self.cluster.software(&node).abilities.contains(&Ability::Tasks);
                let _ = reply.send(match can || !self.subscribers.is_attached(&node) {
                    true => Ok(self.tasks.clone()),
                    false => Err(format!(
                        "{node} runs Ringkeeper 0.1.0 as first released, which has no tasks; upgrade it"
                    )),
                });
            }
            Request::Follow(run, reply) => {
                self.had_work = true;
                let _ = reply.send(self.subscribers.follow(&self.cluster, run));
            }
        }
    }

    /// Gives the core one input, and begins to commit whatever is unsaved.
    fn step(&mut self, input: Input) {
        // The core may skip a report that holds no news, and then says nothing of what is unsaved.
        let is_signal = matches!(input, Input::Node(_) | Input::Gateway(..));
        let now = Now { steady: self.started.elapsed(), wall: wire::wall_time() };
        let unsaved = self.cluster.step(now, input);
        if is_signal && unsaved.is_none() {
            return;
        }
        if unsaved.is_some() && unsaved != self.unsaved {
            // Orders that end ranks need no commit, so they leave without waiting for the disk.
            self.subscribers.send_orders(&self.cluster);
        }
        self.unsaved.clone_from(&unsaved);
        self.committer.offer(unsaved);
    }

    /// Sends out the orders, updates and events for a commit that the store has taken.
    fn act_on(&mut self, commit: Commit) {
        for job in &commit.jobs {
            tracing::info!(run = %job.run, epoch = %job.epoch, phase = ?job.phase, "committed");
        }
        let incidents = commit.incidents.clone();
        let runs: Vec<_> = commit.jobs.iter().map(|job| job.run).collect();
        self.cluster.committed(commit);
        self.subscribers.send_orders(&self.cluster);
        self.subscribers.send_updates(&self.cluster, &incidents);
        self.is_store_down = false;
        self.monitor.notify(ControllerEvent::Committed {
            jobs: wire::operator::jobs(&self.cluster, &runs),
            incidents: incidents.iter().map(wire::operator::incident).collect(),
        });
        self.step(Input::Tick);
    }

    fn submit(
        &mut self,
        spec: JobSpec,
        origin: Origin,
    ) -> Result<(Submitted, Confirmation), Rejection> {
        if let Some(error) = self.committer.error() {
            return Err(Rejection::StoreDown(error));
        }
        let submitted = self.cluster.submit(spec, origin).map_err(Rejection::Refused)?;
        let confirmation = self.committer.confirmation();
        self.step(Input::Tick);
        Ok((submitted, confirmation))
    }

    /// The nodes of this machine that have no stream open.
    fn missing_nodes(&self) -> impl Iterator<Item = &String> {
        let is_missing =
            |name: &&String| !self.subscribers.is_attached(&NodeName(name.to_string()));
        self.config.local_nodes.iter().filter(is_missing)
    }
}
