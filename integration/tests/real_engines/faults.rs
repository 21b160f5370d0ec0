//! Strikes one process of an engine under four streams, and checks the blame and what is left.

use std::collections::BTreeSet;
use std::fs;
use std::os::unix::fs::{DirEntryExt, MetadataExt};
use std::path::PathBuf;
use std::time::Instant;

use ringkeeper_host::process::{Identity, descendants, title};
use ringkeeper_integration::llm::engines::{Engine, command_line};
use ringkeeper_integration::llm::{Server, spares};
use ringkeeper_integration::process::{freeze, kill};
use ringkeeper_integration::wait_for;

use super::run_client;

/// One in each API.
const STREAMS: usize = 4;
const SHARED: &str = "/dev/shm";

#[derive(Clone, Copy, Debug)]
pub enum Blow {
    Kill,
    Freeze,
}

impl Blow {
    pub fn deal(self, pid: u32) {
        match self {
            Self::Kill => kill(pid),
            Self::Freeze => freeze(pid),
        }
    }
}

#[derive(Clone, Copy)]
pub struct Target {
    rank: u32,
    /// How the title of a process under the rank begins. `None` is the rank's own process.
    child: Option<&'static str>,
}

impl Target {
    /// The API server, the engine core and a worker. SGLang's scheduler is both of the last two, so
    /// on one node its detokenizer takes the third place.
    pub fn all_of(engine: Engine, nodes: u32) -> [Self; 3] {
        let (core, worker) = match (engine, nodes) {
            (Engine::Vllm, _) => ("VLLM::EngineCore", "VLLM::Worker"),
            (Engine::Sglang, 1) => ("sglang::scheduler", "sglang::detokenizer"),
            (Engine::Sglang, _) => ("sglang::scheduler", "sglang::scheduler"),
        };
        [(0, None), (0, Some(core)), (nodes - 1, Some(worker))]
            .map(|(rank, child)| Self { rank, child })
    }
}

/// Strikes under a stream in each API. Gives a line that says what was named.
pub fn strike(server: &Server, target: Target, blow: Blow) -> String {
    let signal = match blow {
        Blow::Kill => "SIGKILL",
        Blow::Freeze => "SIGSTOP",
    };
    strike_under(server, target, blow, STREAMS, |pid| {
        run_client("through_a_fault.py", &[&server.url, signal, &pid.to_string()]);
    })
}

/// Once the spares are parked, has `clients` deal the blow to a pid in the midst of their streams.
pub fn strike_under(
    server: &Server,
    Target { rank, child }: Target,
    blow: Blow,
    streams: usize,
    clients: impl FnOnce(u32),
) -> String {
    let spares = spares::await_parked(server);
    let resumed = || server.lab.logs().matches("resumed ").count();
    let (job, resumed_before, faults_before) = (server.job(), resumed(), server.lab.faults().len());
    let (footprint, launcher) = (Footprint::of(&job.pids()), job.pids()[rank as usize]);
    let is_target = |pid: &u32| child.is_some_and(|title| command_line(*pid)[0].starts_with(title));
    let pid = descendants(launcher).into_iter().find(is_target).unwrap_or(launcher);
    let kind = match blow {
        Blow::Kill => "rank-exited",
        Blow::Freeze => "rank-frozen",
    };

    let started = Instant::now();
    clients(pid);
    let took = started.elapsed();
    wait_for("the streams to be resumed", || (resumed() == resumed_before + streams).then_some(()));
    footprint.assert_gone();
    // A start that is cold in any part has a warning.
    let after = server.job();
    assert_eq!((BTreeSet::from_iter(after.pids()), after.warnings), (spares, Vec::new()));

    let faults = server.lab.faults().split_off(faults_before);
    let [fault] = faults.as_slice() else { panic!("one fault was made: {faults:#?}") };
    assert_eq!(fault.blame(), (kind, vec![(rank, launcher)]), "{fault:#?}");
    assert_eq!(fault.culprits[0].node, job.ranks[rank as usize].node);
    let named: Vec<_> = fault.children.iter().map(|it| (it.rank, it.pid)).collect();
    assert_eq!(named, Vec::from_iter(child.map(|_| (rank, pid))), "{fault:#?}");
    // A CPU captures no graphs.
    let phases: Vec<_> = fault.phases.iter().map(|it| it.name.as_str()).collect();
    assert_eq!(phases, ["launch", "imports", "weights", "compile", "first-token"], "{fault:#?}");
    let title = fault.children.first().map_or("the API server", |it| &it.title);
    assert!(title.starts_with(child.unwrap_or_default()), "{fault:#?}");
    let outage = fault.outage_ms.map(|ms| format!(", of which {ms} ms were the outage"));
    format!("{blow:?} of {title} in rank {rank} passed in {took:.0?}{}", outage.unwrap_or_default())
}

pub fn end_cleanly(server: Server) {
    let footprint = Footprint::of(&server.job().pids());
    assert_eq!(server.lab.run(["down"]).code, Some(0));
    footprint.assert_gone();
}

/// An epoch's processes, and the shared memory that they use.
struct Footprint {
    /// A restart takes long enough for a pid to be used again.
    processes: Vec<Identity>,
    files: Vec<PathBuf>,
}

impl Footprint {
    fn of(ranks: &[u32]) -> Self {
        let trees = ranks.iter().flat_map(|&rank| descendants(rank).into_iter().chain([rank]));
        let processes: Vec<_> = trees.collect();
        let used: BTreeSet<_> = processes.iter().flat_map(|&pid| shared_inodes(pid)).collect();
        let all = fs::read_dir(SHARED).unwrap().flatten();
        let files: Vec<_> = all.filter(|it| used.contains(&it.ino())).map(|it| it.path()).collect();
        assert!(!files.is_empty(), "both engines use shared memory");
        Self { processes: processes.into_iter().filter_map(Identity::of).collect(), files }
    }

    #[track_caller]
    fn assert_gone(&self) {
        let living = self.processes.iter().filter(|it| it.lives());
        let processes: Vec<_> = living.map(|it| (it.pid, title(it.pid))).collect();
        let files: Vec<_> = self.files.iter().filter(|file| file.exists()).collect();
        assert!(processes.is_empty() && files.is_empty(), "left behind: {processes:?} {files:?}");
    }
}

/// Those that a process has mapped or open. A semaphore is mapped under another name than it keeps.
fn shared_inodes(pid: u32) -> Vec<u64> {
    let maps = fs::read_to_string(format!("/proc/{pid}/maps")).unwrap_or_default();
    let maps = maps.lines().filter(|line| line.contains(SHARED));
    let mapped = maps.filter_map(|line| line.split(' ').nth(4)?.parse().ok());
    let links = fs::read_dir(format!("/proc/{pid}/fd")).into_iter().flatten().flatten();
    let links = links.filter(|it| fs::read_link(it.path()).is_ok_and(|to| to.starts_with(SHARED)));
    mapped.chain(links.filter_map(|it| Some(fs::metadata(it.path()).ok()?.ino()))).collect()
}
