//! The state machine: inputs go in, a commit comes out, and orders follow what was committed.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use crate::incident::PendingIncidents;
use crate::lifecycle::{JobTracker, Reconciler};
use crate::members::Members;
use crate::nodes::Nodes;
use crate::signal::{Gateway, Report};
use crate::spec::JobSpec;
use crate::start_phases::StartHistory;
use crate::time::PauseAwareClock;
use crate::{
    Incident, Job, JobStatus, Member, NodeName, NodeSoftware, NodeStatus, Now, Orders, Origin,
    Outcome, Phase, RasQuery, Route, RunId, orders,
};

const MAX_LIVE_RUNS: usize = 64;
const MAX_ENDED_RUNS: usize = 500;
/// How many ended system jobs are remembered, apart from users' runs. It covers all runs that can
/// end at once, so the command that submitted them still finds how they ended.
const MAX_ENDED_SYSTEM_RUNS: usize = MAX_LIVE_RUNS;

/// The jobs and members that the store holds, from which a new controller starts.
#[derive(Clone, Debug, Default)]
pub struct StoredState {
    /// Every run that is remembered, live or ended.
    pub jobs: BTreeMap<RunId, Job>,
    /// Every node that belongs to the cluster.
    pub members: BTreeMap<NodeName, Member>,
    /// The highest incident id that has been used.
    pub last_incident: u64,
}

/// Changes that the store must apply together or not at all.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Commit {
    /// The runs to insert or replace.
    pub jobs: Vec<Job>,
    /// The incidents to insert, or to replace by id.
    pub incidents: Vec<Incident>,
    /// The ended runs to delete, because the history is full.
    pub forgotten: Vec<RunId>,
    /// The members to insert or replace.
    pub members: Vec<Member>,
    /// The members to delete.
    pub departed: Vec<NodeName>,
}

/// An event that moves the state machine on.
#[derive(Clone, Debug)]
pub enum Input {
    /// The timer, which is due every 100 ms.
    Tick,
    /// A node's report.
    Node(Report),
    /// A report from the gateway of a run.
    Gateway(RunId, Gateway),
    /// An operator's request.
    Command(Command),
}

/// What an operator can ask for. Asking twice is harmless.
#[derive(Clone, Debug)]
pub enum Command {
    /// Ends a run.
    Stop {
        /// The run to end.
        run: RunId,
        /// The reason that its status will show.
        reason: String,
    },
    /// Suspends the run's verdicts for this long from now. Zero ends a hold.
    Hold(RunId, Duration),
    /// Moves jobs off the node where they can go elsewhere, and places no more there.
    Drain(NodeName),
    /// Ends a drain or a quarantine.
    Reinstate(NodeName),
    /// Drops a node that is gone for good. One that still reports is enrolled again.
    Forget(NodeName),
}

/// The result of a submission that was accepted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Submitted {
    /// A new run was created.
    New(RunId),
    /// The very same job was running already.
    Existing(RunId),
}

/// Why a job was not accepted.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum SubmitError {
    #[error(
        "another job named {0:?} is running, from another file or with other --var flags\n\
         Give this one the same or its own `name`, or stop that one with `supervisor down`."
    )]
    /// A different job with this name is running.
    NameTaken(String),
    #[error(
        "the job's last run is still ending\nTry again once `supervisor status` shows it ended."
    )]
    /// The previous run with this name has not finished ending.
    StillEnding,
    #[error(
        "{MAX_LIVE_RUNS} jobs are running, which is the limit\nStop one with `supervisor down`."
    )]
    /// The cluster has as many live runs as it allows.
    TooManyJobs,
}

/// The state machine that makes every decision about the cluster's jobs and nodes.
pub struct Cluster {
    clock: PauseAwareClock,
    now: Now,
    /// The runs that have not ended, as the store has them. Only these may start anything.
    stored: BTreeMap<RunId, Job>,
    /// The same runs, with the decisions that the store has yet to take.
    draft: BTreeMap<RunId, Job>,
    /// The runs that were offered to the store and not confirmed. The store may hold any version of
    /// them.
    unconfirmed: BTreeSet<RunId>,
    ended: BTreeMap<RunId, Job>,
    trackers: BTreeMap<RunId, JobTracker>,
    incidents: PendingIncidents,
    nodes: Nodes,
}

impl Cluster {
    /// Starts from what the store holds, with every timer at zero.
    pub fn new(state: StoredState) -> Self {
        let (ended, live): (BTreeMap<_, _>, BTreeMap<_, _>) =
            state.jobs.into_iter().partition(|(_, job)| job.has_ended());
        Self {
            clock: PauseAwareClock::default(),
            now: Now::default(),
            trackers: live.keys().map(|run| (*run, JobTracker::default())).collect(),
            stored: live.clone(),
            draft: live,
            unconfirmed: BTreeSet::new(),
            ended,
            incidents: PendingIncidents { last_id: state.last_incident, unsaved: BTreeMap::new() },
            nodes: Nodes::new(Members::new(state.members)),
        }
    }

    /// Applies an input and returns the changes to store. Until [`Self::committed`] confirms them,
    /// each tick returns them again, together with whatever was decided since.
    pub fn step(&mut self, now: Now, input: Input) -> Option<Commit> {
        self.now = self.clock.read(now);
        match input {
            Input::Tick => self.nodes.members.release_those_due(self.now.steady),
            Input::Node(report) => {
                for (&run, _) in report.owners.iter().filter(|(_, lives)| !**lives) {
                    let reason = "the command that started it ended".into();
                    self.apply(Command::Stop { run, reason });
                }
                // A report without news returns early, so a heartbeat costs the same at any cluster
                // size.
                self.nodes.record_report(self.now.steady, report).then_some(())?;
            }
            Input::Gateway(run, gateway) => {
                self.trackers.get_mut(&run)?.hear_gateway(self.now.steady, gateway);
            }
            Input::Command(command) => self.apply(command),
        }
        for run in self.draft.keys().copied().collect::<Vec<_>>() {
            if self.awaits_store(&self.draft[&run]) {
                self.update_job(run, |it| it.await_store());
            }
            if self.has_been_ordered(&self.draft[&run]) {
                self.update_job(run, |it| it.reconcile());
            }
        }
        self.uncommitted()
    }

    /// Registers a node's newest daemon, so that late reports of older daemons are ignored. Call
    /// this before passing the daemon's first report to [`Self::step`].
    pub fn attach(&mut self, first: &Report) {
        self.nodes.attach(first);
    }

    /// Records the version and abilities of a node's daemon. Call it before [`Self::attach`].
    pub fn set_software(&mut self, node: NodeName, software: NodeSoftware) {
        self.nodes.set_software(node, software);
    }

    /// The version and abilities of a node. It has none until it has attached to this controller.
    pub fn software(&self, node: &NodeName) -> &NodeSoftware {
        self.nodes.software(node)
    }

    /// Adds a run, which the next step offers to the store.
    pub fn submit(&mut self, spec: JobSpec, origin: Origin) -> Result<Submitted, SubmitError> {
        if let Some(existing) = self.draft.values().find(|job| job.spec.name == spec.name) {
            let may_be_over = self.nodes.has_yet_to_check_owner(self.now.steady, existing);
            // Release 0.1.0 stored the same file without a patience.
            let spec = JobSpec { patience: existing.spec.patience.and(spec.patience), ..spec };
            return match (existing.is_over() || may_be_over, *existing.spec == spec) {
                (true, _) => Err(SubmitError::StillEnding),
                (false, true) => Ok(Submitted::Existing(existing.run)),
                (false, false) => Err(SubmitError::NameTaken(spec.name)),
            };
        }
        if self.draft.len() >= MAX_LIVE_RUNS {
            return Err(SubmitError::TooManyJobs);
        }
        let last = self.draft.keys().chain(self.ended.keys()).max();
        let run = RunId(last.map_or(1, |last| last.0 + 1));
        let starts = StartHistory::inherited(&spec, self.ended.values().rev());
        self.draft.insert(run, Job { starts, ..Job::new(run, spec, origin) });
        self.trackers.insert(run, JobTracker::new(self.now.steady));
        Ok(Submitted::New(run))
    }

    /// The store has taken a commit. Steps may have been made since it was offered, but the store
    /// must be given one commit at a time, and never an older after a newer.
    pub fn committed(&mut self, commit: Commit) {
        for job in commit.jobs {
            let run = job.run;
            self.unconfirmed.remove(&run);
            if job.has_ended() {
                self.stored.remove(&run);
                self.draft.remove(&run);
                self.trackers.remove(&run);
                self.ended.insert(run, job);
            } else {
                self.stored.insert(run, job);
            }
        }
        self.ended.retain(|run, _| !commit.forgotten.contains(run));
        for incident in commit.incidents {
            if self.incidents.unsaved.get(&incident.id) == Some(&incident) {
                self.incidents.unsaved.remove(&incident.id);
            }
        }
        let kept = commit.members.iter().map(|member| (&member.name, Some(member)));
        for (name, saved) in kept.chain(commit.departed.iter().map(|name| (name, None))) {
            if self.nodes.members.get(name) == saved {
                self.nodes.members.unsaved.remove(name);
            }
        }
    }

    /// What should run on a node. The orders change only when a commit is offered or confirmed, or
    /// when the node's daemon is new.
    pub fn orders(&self, node: &NodeName) -> Orders {
        let jobs = self.stored.values().map(|job| (job, &self.draft[&job.run]));
        let orders = self.nodes.report(node).map(|node| orders::orders(jobs, &self.nodes, node));
        orders.unwrap_or_default()
    }

    /// The ranks through which NCCL's RAS is to be asked. A query decides nothing, so it is not
    /// stored, and this may change at any step.
    pub fn ras_queries(&self) -> impl Iterator<Item = &RasQuery> {
        self.trackers.values().filter_map(|tracker| tracker.ras.query.as_ref())
    }

    /// Where a run's gateway finds its engine. `None` unless the run is stored and live.
    pub fn route(&self, run: RunId) -> Option<Route> {
        self.stored.get(&run).map(orders::route)
    }

    /// What a run's engine answered to the gateway's test prompts while it was healthy. `None`
    /// unless the run is stored and live.
    pub fn healthy_answers(&self, run: RunId) -> Option<&BTreeMap<String, String>> {
        self.stored.get(&run).map(|job| &job.healthy_answers)
    }

    /// Whether no run is live.
    pub fn is_idle(&self) -> bool {
        self.draft.is_empty()
    }

    /// The status of a run, if it is remembered.
    pub fn job_status(&self, run: RunId) -> Option<JobStatus> {
        let job = self.stored.get(&run).or(self.ended.get(&run))?;
        let untracked = JobTracker::default();
        let (tracker, now) = (self.trackers.get(&run).unwrap_or(&untracked), self.now.steady);
        let status = tracker.view(job, &self.nodes, now).status(tracker.hold_left(job, now));
        Some(status.amended_by(self.draft.get(&run).unwrap_or(job)))
    }

    /// The status of every run that is remembered, oldest first.
    pub fn job_statuses(&self) -> Vec<JobStatus> {
        let mut runs: Vec<_> = self.ended.keys().chain(self.stored.keys()).copied().collect();
        runs.sort();
        runs.into_iter().filter_map(|run| self.job_status(run)).collect()
    }

    /// The status of every member, in the order of their names.
    pub fn node_statuses(&self) -> Vec<NodeStatus> {
        self.nodes.members.iter().map(|member| self.nodes.status(self.now.steady, member)).collect()
    }

    fn apply(&mut self, command: Command) {
        match command {
            Command::Stop { run, reason } => {
                self.update_job(run, |it| it.end(Outcome::Stopped(reason)))
            }
            Command::Hold(run, duration) => self.update_job(run, |it| it.hold(duration)),
            Command::Drain(node) => self.nodes.members.drain(&node),
            Command::Reinstate(node) => self.nodes.members.reinstate(&node),
            Command::Forget(node) => self.nodes.forget(&node),
        }
    }

    /// Whether nodes have been sent the orders for the draft's epoch or move. Until then there is
    /// nothing to judge or wait for.
    fn has_been_ordered(&self, draft: &Job) -> bool {
        let is_vacating = |job: &Job| matches!(job.phase, Phase::Vacating(_));
        let stored = self.stored.get(&draft.run);
        let (epoch, was_vacating) =
            stored.map(|it| (it.epoch, is_vacating(it))).unwrap_or_default();
        epoch == draft.epoch && (was_vacating || !is_vacating(draft))
    }

    /// Whether the job's ranks are waiting for orders that the store has not confirmed yet.
    fn awaits_store(&self, draft: &Job) -> bool {
        let has_been_sent = |stored: &Job| {
            (stored.epoch, &stored.phase, &stored.plan) == (draft.epoch, &draft.phase, &draft.plan)
        };
        !matches!(
            draft.phase,
            Phase::Waiting(_) | Phase::Running | Phase::Ending(_) | Phase::Ended(_)
        ) && !self.stored.get(&draft.run).is_some_and(has_been_sent)
    }

    fn update_job(&mut self, run: RunId, act: impl FnOnce(&mut Reconciler)) {
        let Some(mut job) = self.draft.remove(&run) else { return };
        act(&mut Reconciler {
            now: self.now,
            since_pause: self.clock.since_pause(),
            job: &mut job,
            tracker: self.trackers.entry(run).or_default(),
            incidents: &mut self.incidents,
            nodes: &mut self.nodes,
            other_jobs: &self.draft,
        });
        self.draft.insert(run, job);
    }

    fn uncommitted(&mut self) -> Option<Commit> {
        let changed = self.draft.values().filter(|job| self.stored.get(&job.run) != Some(job));
        self.unconfirmed.extend(changed.map(|job| job.run));
        let members = &self.nodes.members;
        let departed = members.unsaved.iter().filter(|name| members.get(name).is_none());
        let beyond = |bound, is_system| {
            let history =
                self.ended.values().filter(move |it| it.spec.is_system_job() == is_system);
            history.rev().skip(bound).map(|job| job.run)
        };
        let forgotten = beyond(MAX_ENDED_RUNS, false).chain(beyond(MAX_ENDED_SYSTEM_RUNS, true));
        let commit = Commit {
            jobs: self.unconfirmed.iter().map(|run| self.draft[run].clone()).collect(),
            members: members.unsaved.iter().filter_map(|name| members.get(name)).cloned().collect(),
            departed: departed.cloned().collect(),
            incidents: self.incidents.unsaved.values().cloned().collect(),
            forgotten: forgotten.collect(),
        };
        (commit != Commit::default()).then_some(commit)
    }
}
