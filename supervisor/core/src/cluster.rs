//! The state machine: inputs go in, a commit comes out, and orders follow what was committed.

use std::collections::BTreeMap;

use crate::incident::Docket;
use crate::lifecycle::{Turn, Watch};
use crate::nodes::Nodes;
use crate::signal::{Gateway, Report};
use crate::spec::JobSpec;
use crate::time::AttentiveClock;
use crate::{
    Incident, Job, JobStatus, Launch, NodeName, NodeState, NodeStatus, Now, Origin, Outcome, Route,
    RunId, orders,
};

const MOST_LIVE_RUNS: usize = 64;
const MOST_ENDED_RUNS: usize = 500;

/// What a store holds.
#[derive(Clone, Debug, Default)]
pub struct Ledger {
    pub jobs: BTreeMap<RunId, Job>,
    pub last_incident: u64,
}

/// Changes for the store to take together or not at all.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Commit {
    pub jobs: Vec<Job>,
    /// New ones, and ones that replace those with their id.
    pub incidents: Vec<Incident>,
    pub forgotten: Vec<RunId>,
}

#[derive(Clone, Debug)]
pub enum Input {
    /// Due every 100 ms.
    Tick,
    Node(Report),
    Gateway(RunId, Gateway),
    Stop {
        run: RunId,
        reason: String,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Submitted {
    New(RunId),
    /// The very same job was running already.
    Existing(RunId),
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum Refusal {
    #[error(
        "another job named {0:?} is running\n\
         Give this one its own `name`, or stop that one with `supervisor down`."
    )]
    NameTaken(String),
    #[error(
        "the job's last run is still ending\nTry again once `supervisor status` shows it ended."
    )]
    StillEnding,
    #[error(
        "{MOST_LIVE_RUNS} jobs are running, which is the limit\nStop one with `supervisor down`."
    )]
    TooManyJobs,
}

pub struct Cluster {
    clock: AttentiveClock,
    now: Now,
    /// The runs that have not ended, as the store has them. Only these may start anything.
    stored: BTreeMap<RunId, Job>,
    /// The same runs, with the decisions that the store has yet to take.
    draft: BTreeMap<RunId, Job>,
    ended: BTreeMap<RunId, Job>,
    watches: BTreeMap<RunId, Watch>,
    docket: Docket,
    nodes: Nodes,
}

impl Cluster {
    pub fn new(ledger: Ledger) -> Self {
        let (ended, live): (BTreeMap<_, _>, BTreeMap<_, _>) =
            ledger.jobs.into_iter().partition(|(_, job)| job.has_ended());
        Self {
            clock: AttentiveClock::default(),
            now: Now::default(),
            watches: live.keys().map(|run| (*run, Watch::default())).collect(),
            stored: live.clone(),
            draft: live,
            ended,
            docket: Docket { last_id: ledger.last_incident, unsaved: BTreeMap::new() },
            nodes: Nodes::default(),
        }
    }

    /// Returns what the store should take. Until [`Self::committed`] says that it has, each tick
    /// offers it again, with whatever was decided since.
    pub fn step(&mut self, now: Now, input: Input) -> Option<Commit> {
        self.now = self.clock.read(now);
        match input {
            Input::Tick => {}
            // A mere heartbeat costs the same however large the cluster is.
            Input::Node(report) => self.nodes.hear(self.now.steady, report).then_some(())?,
            Input::Gateway(run, gateway) => self.watches.get_mut(&run)?.gateway = gateway,
            Input::Stop { run, reason } => {
                self.turn(run, |turn| turn.end(Outcome::Stopped(reason)))
            }
        }
        for run in self.draft.keys().copied().collect::<Vec<_>>() {
            // No order has left for an epoch that is not stored, so there is nothing to judge.
            if self.stored.get(&run).is_none_or(|stored| stored.epoch == self.draft[&run].epoch) {
                self.turn(run, |turn| turn.take());
            }
        }
        self.uncommitted()
    }

    /// Adds a run, which the next step offers to the store.
    pub fn submit(&mut self, spec: JobSpec, origin: Origin) -> Result<Submitted, Refusal> {
        if let Some(namesake) = self.draft.values().find(|job| job.spec.name == spec.name) {
            return match (namesake.is_over(), *namesake.spec == spec) {
                (true, _) => Err(Refusal::StillEnding),
                (false, true) => Ok(Submitted::Existing(namesake.run)),
                (false, false) => Err(Refusal::NameTaken(spec.name)),
            };
        }
        if self.draft.len() >= MOST_LIVE_RUNS {
            return Err(Refusal::TooManyJobs);
        }
        let last = self.draft.keys().chain(self.ended.keys()).max();
        let run = RunId(last.map_or(1, |last| last.0 + 1));
        self.draft.insert(run, Job::new(run, spec, origin));
        self.watches.insert(run, Watch::default());
        Ok(Submitted::New(run))
    }

    /// The store has taken the commit that the last step returned.
    pub fn committed(&mut self, commit: Commit) {
        for job in commit.jobs {
            let run = job.run;
            if job.has_ended() {
                self.stored.remove(&run);
                self.draft.remove(&run);
                self.watches.remove(&run);
                self.ended.insert(run, job);
            } else {
                self.stored.insert(run, job);
            }
        }
        self.ended.retain(|run, _| !commit.forgotten.contains(run));
        self.docket.unsaved.clear();
    }

    /// Changes only with a step that returns a commit, and when the node's daemon is new.
    pub fn orders(&self, node: &NodeName) -> Vec<Launch> {
        let Some(report) = self.nodes.report(node) else { return Vec::new() };
        let launches = |job| orders::launches(job, &self.draft[&job.run], &self.nodes, report);
        self.stored.values().flat_map(launches).collect()
    }

    pub fn route(&self, run: RunId) -> Option<Route> {
        self.stored.get(&run).map(orders::route)
    }

    /// The stored runs that have not ended.
    pub fn live_jobs(&self) -> impl Iterator<Item = &Job> {
        self.stored.values()
    }

    pub fn is_idle(&self) -> bool {
        self.draft.is_empty()
    }

    pub fn job_status(&self, run: RunId) -> Option<JobStatus> {
        let job = self.stored.get(&run).or(self.ended.get(&run))?;
        Some(Watch::default().scene(job, &self.nodes, self.now.steady).status())
    }

    /// Every run that is remembered, oldest first.
    pub fn job_statuses(&self) -> Vec<JobStatus> {
        let mut runs: Vec<_> = self.ended.keys().chain(self.stored.keys()).copied().collect();
        runs.sort();
        runs.into_iter().filter_map(|run| self.job_status(run)).collect()
    }

    pub fn node_statuses(&self) -> Vec<NodeStatus> {
        let status = |Report { name, host, pid, .. }: &Report| {
            let is_fresh = self.nodes.is_fresh(self.now.steady, name);
            let state = if is_fresh { NodeState::Ready } else { NodeState::Silent };
            NodeStatus { name: name.clone(), host: host.clone(), pid: *pid, state }
        };
        self.nodes.reports().map(status).collect()
    }

    fn turn(&mut self, run: RunId, act: impl FnOnce(&mut Turn)) {
        let Some(mut job) = self.draft.remove(&run) else { return };
        act(&mut Turn {
            now: self.now,
            job: &mut job,
            watch: self.watches.entry(run).or_default(),
            docket: &mut self.docket,
            nodes: &self.nodes,
            other_jobs: &self.draft,
        });
        self.draft.insert(run, job);
    }

    fn uncommitted(&self) -> Option<Commit> {
        let changed = self.draft.values().filter(|job| self.stored.get(&job.run) != Some(job));
        let surplus = self.ended.len().saturating_sub(MOST_ENDED_RUNS);
        let commit = Commit {
            jobs: changed.cloned().collect(),
            incidents: self.docket.unsaved.values().cloned().collect(),
            forgotten: self.ended.keys().take(surplus).copied().collect(),
        };
        (commit != Commit::default()).then_some(commit)
    }
}
