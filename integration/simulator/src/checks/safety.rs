//! Checks the invariants that hold at every moment, whatever goes wrong.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::time::Duration;

use ringkeeper_core::{
    Cluster, Commit, Epoch, Incident, IncidentOutcome, Job, Kind, Launch, NodeName, Orders, Part,
    Phase, Rank, RunId, Slot, StoredState,
};

use super::{Invariant, Violation};
use crate::config::ranks_on_a_node;
use crate::model::{CommitId, Machine, Process};

#[derive(Default)]
pub(crate) struct SafetyChecker {
    pub forbids_restarts: bool,
    /// Whether faults may be named although restarts are forbidden.
    pub allows_waits: bool,
    /// When each term's leader first offered each incident.
    pub detected: BTreeMap<(u64, u64), Duration>,
    /// How often things happened, to show what the runs have covered.
    pub coverage: BTreeMap<String, u64>,
    pub runs: BTreeMap<RunId, History>,
    started: BTreeSet<(Slot, Option<u64>)>,
    violation: Option<Violation>,
}

/// All that the store has ever held of a run.
#[derive(Default)]
pub(crate) struct History {
    /// Each epoch's nodes, by rank.
    pub layouts: BTreeMap<Epoch, Vec<NodeName>>,
    /// When each epoch was first stored.
    pub began: BTreeMap<Epoch, Duration>,
    name: String,
    /// The launch that each rank of each epoch was ordered with.
    launches: BTreeMap<(Epoch, Rank), u64>,
    over_since: Option<CommitId>,
}

impl SafetyChecker {
    pub fn verdict(&self) -> Result<(), Violation> {
        self.violation.clone().map_or(Ok(()), Err)
    }

    pub fn count(&mut self, what: impl Into<String>) {
        *self.coverage.entry(what.into()).or_default() += 1;
    }

    pub fn on_offered(&mut self, now: Duration, term: u64, commit: &Commit) {
        /// This is far more than any scenario causes. A runaway core must fail its run, not prolong
        /// it.
        const MAX_INCIDENTS: usize = 1000;
        for incident in &commit.incidents {
            self.detected.entry((term, incident.id)).or_insert(now);
        }
        self.require(
            self.detected.len() <= MAX_INCIDENTS,
            Invariant::Progress,
            format_args!("incidents never cease"),
        );
    }

    /// Checks a job that the store has taken, and returns its nodes by rank.
    pub fn on_stored(&mut self, now: Duration, commit_id: CommitId, job: &Job) -> Vec<NodeName> {
        let Job { run, epoch, spec, .. } = job;
        let (layout, is_over) =
            (layout(job), matches!(job.phase, Phase::Ending(_) | Phase::Ended(_)));
        let mut history = self
            .runs
            .remove(run)
            .unwrap_or_else(|| History { name: spec.name.clone(), ..History::default() });

        let (newest, its_layout) = history.layouts.last_key_value().unzip();
        let is_same = newest == Some(epoch) && (job.has_ended() || its_layout == Some(&layout));
        self.require(
            history.name == spec.name && (newest < Some(epoch) || is_same),
            Invariant::NumbersAreNeverReused,
            format_args!("run {run} is stored in epoch {epoch} on {layout:?}, after {newest:?} on {its_layout:?}"),
        );
        let per_node = spec.ranks_per_node as usize;
        let nodes = BTreeSet::from_iter(&layout);
        let is_whole = spec.nodes.contains(&(nodes.len() as u32))
            && layout.chunks(per_node).all(|ranks| ranks.iter().all(|node| *node == ranks[0]))
            && layout.len() == nodes.len() * ranks_on_a_node(spec);
        self.require(
            layout.is_empty() || is_whole,
            Invariant::AllRanksOrNone,
            format_args!("run {run} is placed on {layout:?}"),
        );
        self.require(
            is_over || history.over_since.is_none(),
            Invariant::StoppedStaysStopped,
            format_args!("run {run} was over, and is now {:?}", job.phase),
        );

        if is_over {
            history.over_since.get_or_insert(commit_id);
        }
        let last_size = history.layouts.values().map(Vec::len).rfind(|size| *size > 0);
        match last_size.filter(|_| !layout.is_empty()) {
            Some(last) if layout.len() < last => self.count("job shrank"),
            Some(last) if layout.len() > last => self.count("job grew"),
            _ => {}
        }
        history.began.entry(*epoch).or_insert(now);
        history.layouts.entry(*epoch).or_insert_with(|| layout.clone());
        self.runs.insert(*run, history);
        layout
    }

    pub fn on_incident(&mut self, before: Option<&Incident>, incident: &Incident) {
        let Incident { id, run, epoch, kind, evidence, .. } = incident;
        match before {
            None => self.count(format!("verdict {kind}")),
            Some(before) => self.require(
                (before.run, before.epoch, before.kind) == (*run, *epoch, *kind),
                Invariant::NumbersAreNeverReused,
                format_args!("incident {id} replaces another"),
            ),
        }
        if incident.outcome == IncidentOutcome::Cleared && *kind != Kind::Jitter {
            self.count(format!("{kind} cleared"));
        }
        let is_harmless = matches!(kind, Kind::Jitter | Kind::Unreachable)
            || self.allows_waits && !incident.outcome.interrupts();
        self.require(
            !self.forbids_restarts || is_harmless,
            Invariant::HarmlessFaultsRestartNothing,
            format_args!("{kind} in run {run}: {evidence:?}"),
        );
    }

    /// Checks a node's orders. `known` is the newest commit that their sender knows to have landed.
    pub fn on_orders(&mut self, known: CommitId, node: &NodeName, orders: &Orders) {
        let (mut gpus, mut ports) = (BTreeMap::new(), BTreeMap::new());
        for launch in &orders.launches {
            let Slot { run, part, .. } = launch.slot;
            if launch.stop_within.is_none() {
                self.on_order_to_start(known, node, launch);
            }
            for gpu in
                launch.env.get("CUDA_VISIBLE_DEVICES").into_iter().flat_map(|it| it.split(','))
            {
                let is_theirs = *gpus.entry(gpu).or_insert(run) == run;
                self.require(
                    is_theirs,
                    Invariant::NothingIsGivenTwice,
                    format_args!("two runs are given GPU {gpu} of {node}"),
                );
            }
            for port in launch.ports.iter().filter(|_| part == Part::Rank(Rank(0))) {
                let is_new = ports.insert(port, run).is_none();
                self.require(
                    is_new,
                    Invariant::NothingIsGivenTwice,
                    format_args!("port {port} of {node} is given twice"),
                );
            }
        }
    }

    fn on_order_to_start(&mut self, known: CommitId, node: &NodeName, launch: &Launch) {
        let slot @ Slot { run, part, .. } = launch.slot;
        let epoch = launch.ring.as_ref().map_or(Epoch(slot.launch), |ring| ring.epoch);
        let history = self.runs.get(&run);
        let layout = history.and_then(|history| history.layouts.get(&epoch));
        let (size, is_over) = (
            layout.map(Vec::len),
            history.and_then(|it| it.over_since).is_some_and(|since| since <= known),
        );
        let is_stored = match part {
            Part::Rank(rank) => layout.and_then(|nodes| nodes.get(rank.0 as usize)) == Some(node),
            Part::Prepare | Part::BeforeLaunch => layout.is_some_and(|nodes| nodes.contains(node)),
            Part::Gateway => history.is_some(),
        };
        self.require(
            is_stored,
            Invariant::CommitThenAct,
            format_args!("{node} is told to run {slot:?} of epoch {epoch}, which is not stored"),
        );
        self.require(
            !is_over,
            Invariant::StoppedStaysStopped,
            format_args!("{node} is told to run {slot:?}, whose run is over"),
        );

        let (Part::Rank(rank), Some(history)) = (part, self.runs.get_mut(&run)) else { return };
        let first = *history.launches.entry((epoch, rank)).or_insert(slot.launch);
        self.require(
            first == slot.launch,
            Invariant::NumbersAreNeverReused,
            format_args!("epoch {epoch} has two processes for {slot:?}"),
        );
        let told = launch.env["WORLD_SIZE"].parse().ok();
        self.require(
            told == size,
            Invariant::AllRanksOrNone,
            format_args!("{slot:?} is told of {told:?} ranks, not {size:?}"),
        );
    }

    pub fn on_start(&mut self, machine: &Machine, daemon: u64, new: &Process) {
        // `prepare` runs on every node, and again if a power cut has taken its result.
        let is_first = self.started.insert((
            new.slot,
            (new.slot.part == Part::Prepare).then_some(daemon ^ machine.id as u64),
        ));
        self.require(
            is_first,
            Invariant::NoSlotStartsTwice,
            format_args!("{} starts {new} again", machine.name),
        );
        for old in machine.processes.iter().filter(|old| old.is_alive()) {
            let is_fellow = old.slot.run == new.slot.run && old.slot.part != new.slot.part;
            let shares_gpu = !is_fellow && old.gpus.iter().any(|gpu| new.gpus.contains(gpu));
            let shares_port = old.ports.iter().any(|port| new.ports.contains(port));
            self.require(
                !shares_gpu && !shares_port,
                Invariant::NothingIsGivenTwice,
                format_args!("{new} starts on a GPU or port that {old} still has"),
            );
            let is_engine = old.is_rank() && !old.is_persistent && old.slot.run == new.slot.run;
            self.require(
                !(new.is_persistent && is_engine),
                Invariant::PersistentRanksPersist,
                format_args!("{new} starts while {old} may still use its predecessor"),
            );
        }
        if machine.config.is_spare && new.is_rank() {
            self.count("rank started on a spare");
        }
    }

    pub fn on_death(&mut self, node: &NodeName, process: &Process) {
        self.require(
            !self.forbids_restarts || !process.is_rank(),
            Invariant::HarmlessFaultsRestartNothing,
            format_args!("on {node}, {process}"),
        );
    }

    fn require(&mut self, holds: bool, invariant: Invariant, otherwise: fmt::Arguments) {
        if !holds && self.violation.is_none() {
            self.violation = Some(Violation::of(invariant, otherwise.to_string()));
        }
    }
}

/// A job's nodes by rank. They are read from its status, since its plan is private.
fn layout(job: &Job) -> Vec<NodeName> {
    let state = StoredState { jobs: [(job.run, job.clone())].into(), ..StoredState::default() };
    let status = Cluster::new(state).job_status(job.run).expect("it is in the ledger");
    status.ranks.into_iter().map(|rank| rank.node).collect()
}
