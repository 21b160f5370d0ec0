//! The configuration of a run's cluster and jobs.

use std::fmt;
use std::time::Duration;

use ringkeeper_core::spec::{FileContext, JobFile, JobSpec, Patience};

use crate::ms;
use crate::rng::Rng;

/// The roles of a job whose ranks need a weight daemon on each node.
fn roles(is_group: bool) -> String {
    format!(
        "[[role]]\nname = 'weights'\nargs = []\nready = 'port'\npersist = true\ngroup = {is_group}\n\
         [[role]]\nname = 'engine'\nargs = []"
    )
}

/// How many ranks of all its roles a job has on each node.
pub(crate) fn ranks_on_a_node(spec: &JobSpec) -> usize {
    spec.ranks_per_node as usize * spec.roles.len().max(1)
}

/// How long after its start a fault that can clear restarts a job that was drawn at random.
pub(crate) fn restart_due(spec: &JobSpec) -> Duration {
    match spec.patience {
        Some(Patience::Fixed(patience)) => patience.max(spec.timeouts.silent),
        _ => spec.timeouts.silent,
    }
}

/// A cluster and the jobs that it is to run.
#[derive(Clone, Debug)]
pub struct ClusterConfig {
    /// One node for each machine.
    pub nodes: Vec<NodeConfig>,
    /// How many of the first machines' controllers may lead. If only one may, the store is embedded
    /// in it.
    pub candidates: usize,
    /// The jobs, which are submitted in this order.
    pub jobs: Vec<JobConfig>,
}

/// One machine's node.
#[derive(Clone, Copy, Debug, Default)]
pub struct NodeConfig {
    /// How many GPUs it has, up to 4.
    pub gpus: usize,
    /// Whether it only stands in for nodes that a job has lost.
    pub is_spare: bool,
}

/// A job, and how it behaves.
#[derive(Clone, Debug)]
pub struct JobConfig {
    /// What is submitted.
    pub spec: JobSpec,
    /// How the job's ranks behave.
    pub program: Program,
    /// Whether a command on the first machine owns the job.
    pub is_foreground: bool,
}

/// How a job's ranks behave.
#[derive(Clone, Copy, Debug, Default)]
pub struct Program {
    /// Whether it uses the SDK, and so re-forms its ring without a restart.
    pub uses_sdk: bool,
    /// Whether it has the hook or the plugin, which a program that uses the SDK does not need.
    pub is_hooked: bool,
    /// Whether it enters no collectives, like a server with no requests.
    pub is_idle: bool,
    /// Whether, without the SDK, it exits when a peer's connection is reset. Otherwise it hangs.
    pub dies_with_peers: bool,
    /// Whether only SIGKILL ends it.
    pub ignores_sigterm: bool,
    /// How long it takes from its start until it connects.
    pub loads_in: Duration,
    /// The number of collectives in one ring after which it succeeds, if it ever ends.
    pub length: Option<u64>,
}

impl Program {
    pub(crate) fn has_counters(&self) -> bool {
        self.uses_sdk || self.is_hooked
    }
}

impl ClusterConfig {
    /// Picks a cluster at random. With `is_endless`, no job ends by itself or runs out of restarts.
    /// With `is_patient`, every job waits for faults to clear.
    pub(crate) fn random(rng: &mut Rng, is_endless: bool, is_patient: bool) -> Self {
        // Beyond 16 nodes, each probes only its neighbours.
        let size =
            if rng.below(100) == 0 { 18 } else { rng.one_of([1, 2, 2, 3, 3, 3, 4, 4, 5, 8]) };
        let gpus = rng.one_of([0, 2, 4]);
        let node = |index| NodeConfig { gpus, is_spare: index > 1 && rng.percent(20) };
        let nodes: Vec<_> = (0..size).map(node).collect();
        let candidates = if rng.percent(50) { size.min(3) } else { 1 };
        let jobs = 0..rng.one_of([1, 1, 1, 2, 2, 3]);
        let jobs = jobs
            .map(|index| JobConfig::random(rng, index, &nodes, is_endless, is_patient))
            .collect();
        Self { nodes, candidates, jobs }
    }
}

impl JobConfig {
    /// A background job. `keys` are the lines of its job file, without its name and command.
    pub fn new(name: &str, keys: &str, program: Program) -> Self {
        let text = format!("name = '{name}'\ncommand = ['rank']\n{keys}");
        let setting = FileContext { path: "/job.toml".into(), ..FileContext::default() };
        let spec = JobFile::parse(&text, &setting).expect("the job file is valid").spec;
        Self { spec, program, is_foreground: false }
    }

    fn random(
        rng: &mut Rng,
        index: usize,
        nodes: &[NodeConfig],
        is_endless: bool,
        is_patient: bool,
    ) -> Self {
        let max = rng.in_range(1..=nodes.iter().filter(|node| !node.is_spare).count() as u64);
        let max = max.max(rng.in_range(1..=max + 1).min(nodes.len() as u64));
        // Probes do not cover every link of a mesh of more than 16 nodes.
        let topology = if max > 16 { "ring" } else { rng.one_of(["mesh", "ring"]) };
        let min = if rng.percent(40) { rng.in_range(1..=max) } else { max };
        let serves = rng.percent(40);
        let uses_sdk = rng.percent(50);
        let is_patient = is_patient || rng.percent(25);
        let keys = [
            format!("nodes = '{min}:{max}'"),
            format!("ranks_per_node = {}", rng.one_of([1, 1, 2])),
            format!("gpus_per_rank = {}", rng.below(2).min(nodes[0].gpus)),
            format!("topology = '{topology}'"),
            if rng.percent(20) { "prepare = ['fetch']" } else { "" }.into(),
            format!(
                "restart.budget = {}",
                if is_endless { 1000 } else { rng.one_of([2, 5, 1000]) }
            ),
            format!("timeouts.silent = '{}s'", rng.one_of([1, 1, 2, 3])),
            format!("restart.patience = '{}s'", if is_patient { rng.one_of([6, 15]) } else { 0 }),
            "timeouts.collective = '4s'\ntimeouts.busy = '8s'".into(),
            "timeouts.startup = '15s'\ntimeouts.stop = '1s'".into(),
            if serves { "serve.listen = '127.0.0.1:0'" } else { "" }.into(),
            if !uses_sdk && rng.percent(30) { roles(rng.percent(50)) } else { String::new() },
        ];
        let is_finite = !is_endless && !serves && rng.percent(25);
        let program = Program {
            uses_sdk,
            is_hooked: rng.percent(50),
            is_idle: serves && rng.percent(50),
            dies_with_peers: rng.percent(50),
            ignores_sigterm: rng.percent(20),
            loads_in: ms(rng.one_of([10, 100, 500])),
            length: is_finite.then(|| rng.in_range(1..=60)),
        };
        let job = Self::new(&format!("job{index}"), &keys.join("\n"), program);
        Self { is_foreground: !is_endless && rng.percent(15), ..job }
    }
}

impl fmt::Display for JobConfig {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let JobSpec { name, nodes, ranks_per_node, gpus_per_rank, topology, .. } = &self.spec;
        write!(f, "{name}: {nodes:?} nodes in a {topology:?}, ")?;
        write!(f, "{ranks_per_node} ranks on each with {gpus_per_rank} GPUs, ")?;
        write!(f, "silent {:?}, budget {}, ", self.spec.timeouts.silent, self.spec.restart_budget)?;
        write!(f, "{:?}, {} roles, ", self.spec.patience, self.spec.roles.len())?;
        write!(f, "serves: {}, {:?}", self.spec.serve.is_some(), self.program)
    }
}
