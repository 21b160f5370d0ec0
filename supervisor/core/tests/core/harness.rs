//! A cluster with a job, and fake nodes that follow their orders. Tests edit what they report.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use ringkeeper_core::signal::{Ending, Exit, Gateway, Peer, Process, Report, Stopped};
use ringkeeper_core::spec::{FileContext, JobFile};
use ringkeeper_core::{
    Cluster, Command, Incident, Input, JobStatus, Kind, Launch, NodeName, Now, Origin, Part, Rank,
    RunId, StoredState, WallTime,
};

const TICK: Duration = Duration::from_millis(100);
pub const RUN: RunId = RunId(1);

pub struct Harness {
    pub cluster: Cluster,
    pub now: Duration,
    pub nodes: Vec<Report>,
    /// Nodes that the controller does not hear.
    pub unheard: BTreeSet<usize>,
    /// Probes that do not arrive, as (from, to).
    pub cut: BTreeSet<(usize, usize)>,
    pub is_store_down: bool,
    incidents: BTreeMap<u64, Incident>,
    stored: StoredState,
    has_controller: bool,
    last_pid: u32,
}

impl Harness {
    /// Runs `job` for a second, by when it has started if it can.
    pub fn new(nodes: usize, job: &str) -> Self {
        let node = |n| Report {
            name: name(n),
            address: format!("10.0.0.{n}"),
            free_ports: (1000..1100).collect(),
            ..Report::default()
        };
        let mut harness = Self {
            cluster: Cluster::new(StoredState::default()),
            now: Duration::ZERO,
            nodes: (0..nodes).map(node).collect(),
            unheard: BTreeSet::new(),
            cut: BTreeSet::new(),
            is_store_down: false,
            incidents: BTreeMap::new(),
            stored: StoredState::default(),
            has_controller: true,
            last_pid: 99,
        };
        harness.advance(0.1);
        harness.submit(job);
        harness
    }

    /// Adds a job, and runs it for a second.
    pub fn submit(&mut self, job: &str) {
        let command = if job.contains("[[role]]") { "" } else { "command = ['x']" };
        let file = JobFile::parse(&format!("{command}\n{job}"), &FileContext::default()).unwrap();
        self.cluster.submit(file.spec, Origin::default()).unwrap();
        self.advance(1.0);
    }

    pub fn advance(&mut self, seconds: f64) {
        for _ in 0..(seconds * 10.0).round() as u32 {
            self.now += TICK;
            for node in 0..self.nodes.len() {
                self.age(node);
                if self.has_controller && !self.unheard.contains(&node) {
                    self.apply_orders(node);
                    self.report(node);
                }
            }
            self.step(Input::Tick);
        }
    }

    /// Delivers a node's report, without having the node follow its orders first.
    pub fn report(&mut self, node: usize) {
        self.step(Input::Node(self.nodes[node].clone()));
    }

    pub fn command(&mut self, command: Command) {
        self.step(Input::Command(command));
    }

    pub fn report_gateway(&mut self, news: Gateway) {
        self.step(Input::Gateway(RUN, news));
    }

    /// What a node is told to run.
    pub fn launches(&self, node: usize) -> Vec<Launch> {
        self.cluster.orders(&name(node)).launches
    }

    /// The newest process of a rank of the first job.
    pub fn rank(&mut self, rank: u32) -> &mut Process {
        let processes = self.nodes.iter_mut().flat_map(|node| &mut node.processes);
        let launches =
            processes.filter(|(slot, _)| (slot.run, slot.part) == (RUN, Part::Rank(Rank(rank))));
        launches.max_by_key(|(slot, _)| slot.launch).unwrap().1
    }

    pub fn exit(&mut self, rank: u32, how: Ending) {
        self.rank(rank).exit = Some(exit(how, false));
    }

    pub fn freeze(&mut self, rank: u32) {
        self.rank(rank).stopped = Some(Stopped { pid: 1, age: Duration::ZERO });
    }

    /// Has a rank report its next step.
    pub fn take_step(&mut self, rank: u32) {
        let process = self.rank(rank);
        (process.step, process.step_age) = (Some(process.step.unwrap_or(0) + 1), Duration::ZERO);
        process.first_progress_age.get_or_insert_default();
    }

    /// Passes time in which the nodes see these ranks do nothing, and the others work.
    pub fn rest(&mut self, ranks: &[u32], seconds: f64) {
        for _ in 0..(seconds * 10.0).round() as u32 {
            ranks.iter().for_each(|rank| self.rank(*rank).start.inactive_for += TICK);
            self.advance(0.1);
        }
    }

    /// Ends the controller. Time goes on for the nodes until [`Self::start_controller`].
    pub fn kill_controller(&mut self) {
        self.has_controller = false;
    }

    /// Passes time in which the controller is stopped.
    pub fn pause_controller(&mut self, seconds: f64) {
        self.has_controller = false;
        self.advance(seconds);
        self.has_controller = true;
    }

    /// Starts a controller that knows only what the store holds.
    pub fn start_controller(&mut self) {
        (self.cluster, self.has_controller) = (Cluster::new(self.stored.clone()), true);
        for node in
            (0..self.nodes.len()).filter(|it| !self.unheard.contains(it)).collect::<Vec<_>>()
        {
            self.report(node);
        }
    }

    pub fn power_off(&mut self, node: usize) {
        self.unheard.insert(node);
        self.cut.extend((0..self.nodes.len()).flat_map(|other| [(node, other), (other, node)]));
    }

    pub fn reboot(&mut self, node: usize) {
        self.nodes[node].incarnation += 1;
        self.nodes[node].processes.clear();
        self.report(node);
    }

    pub fn heal(&mut self) {
        self.unheard.clear();
        self.cut.clear();
    }

    pub fn job(&self) -> JobStatus {
        self.cluster.job_status(RUN).unwrap()
    }

    /// The node of each rank.
    pub fn ring(&self) -> String {
        self.job().ranks.iter().map(|rank| rank.node.0.as_str()).collect::<Vec<_>>().join(" ")
    }

    /// Each stored incident's kind and the ranks that it blames.
    pub fn blames(&self) -> Vec<(Kind, Vec<u32>)> {
        let ranks = |it: &Incident| {
            it.culprits.iter().filter_map(|culprit| Some(culprit.rank?.0)).collect()
        };
        self.incidents.values().map(|incident| (incident.kind, ranks(incident))).collect()
    }

    pub fn recovered(&self) -> usize {
        self.incidents.values().filter(|incident| incident.recovered_at.is_some()).count()
    }

    pub fn incident(&self, id: u64) -> &Incident {
        &self.incidents[&id]
    }

    pub fn last_incident(&self) -> &Incident {
        self.incidents.values().last().unwrap()
    }

    fn step(&mut self, input: Input) {
        let now = Now { steady: self.now, wall: WallTime(self.now.as_millis() as u64) };
        let commit = self.has_controller.then(|| self.cluster.step(now, input)).flatten();
        if let Some(commit) = commit.filter(|_| !self.is_store_down) {
            self.incidents.extend(commit.incidents.iter().map(|it| (it.id, it.clone())));
            self.stored.last_incident = self.incidents.len() as u64;
            self.stored.jobs.extend(commit.jobs.iter().map(|it| (it.run, it.clone())));
            self.stored
                .members
                .extend(commit.members.iter().map(|it| (it.name.clone(), it.clone())));
            self.cluster.committed(commit);
        }
    }

    fn age(&mut self, node: usize) {
        for process in self.nodes[node].processes.values_mut() {
            (process.age, process.idle) = (process.age + TICK, process.idle + TICK);
            process.step_age += TICK;
            process.first_progress_age.iter_mut().for_each(|age| *age += TICK);
            process.exit.iter_mut().for_each(|exit| exit.age += TICK);
            process.stopped.iter_mut().for_each(|stopped| stopped.age += TICK);
            process.dead_child.iter_mut().for_each(|child| child.age += TICK);
            process
                .counters
                .iter_mut()
                .for_each(|it| (it.age, it.finished_age) = (it.age + TICK, it.finished_age + TICK));
        }
        for from in (0..self.nodes.len()).filter(|from| *from != node) {
            let peer = self.nodes[node].peers.entry(name(from)).or_default();
            let silence =
                if self.cut.contains(&(from, node)) { peer.silence + TICK } else { Duration::ZERO };
            *peer = Peer { silence, was_heard: true, hailed_for: peer.hailed_for + TICK };
        }
    }

    fn apply_orders(&mut self, node: usize) {
        let launches = self.launches(node);
        let wanted: Vec<_> =
            launches.iter().filter(|it| it.stop_within.is_none()).map(|it| it.slot).collect();
        for (_, process) in
            self.nodes[node].processes.iter_mut().filter(|(slot, _)| !wanted.contains(slot))
        {
            process.exit.get_or_insert(exit(Ending::Signal(9), true));
        }
        for slot in wanted {
            self.nodes[node].processes.entry(slot).or_insert_with(|| {
                self.last_pid += 1;
                Process { pid: Some(self.last_pid), ..Process::default() }
            });
        }
    }
}

pub fn name(node: usize) -> NodeName {
    NodeName(format!("n{node}"))
}

pub fn exit(how: Ending, ordered: bool) -> Exit {
    Exit { how, ordered, age: Duration::ZERO, last_lines: Vec::new(), findings: Vec::new() }
}
