//! The evidence that the rules have collected from the logs so far. Its size is bounded.

use std::collections::{BTreeMap, VecDeque};

use super::line::{Line, leading};
use super::nccl_tests::TestLaunches;
use super::rank_map::{GUESSED, HostId, Identity, RankMap};
use super::ras_reports::RasReports;
use super::{Cause, Quote};

/// How many processes are remembered to have shown each clue.
const MAX_HITS_PER_CLUE: usize = 1024;
const MAX_QUOTE_BYTES: usize = 320;
/// A job that reports this many steps after an error has got over it, whatever happens later.
const STEPS_TO_RECOVER: usize = 16;

/// What a line of a log is evidence of.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Clue {
    Of(Cause, Weight),
    Death(Death),
    /// The line's writer failed because of a peer or the network.
    Victim,
    /// The line names a process that closed its connection to the writer.
    HungUp,
    /// Something has gone wrong for good, whatever it was.
    Failure,
    Claim(Topic),
    Fact(Fact),
}

/// How strongly a line points to its cause.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Weight {
    Sure,
    /// The line shows a fault, unless the job went on afterwards.
    Survivable,
    /// Like `Survivable`, but a root cause could also have brought the fault about.
    Secondary,
    /// Like `Survivable`, but any other fault could also have caused the line.
    Ambiguous,
    /// The line is only worth quoting once other lines have shown the cause.
    Supporting,
}

/// How a process was seen to die, from the strongest sign of a culprit to the weakest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Death {
    /// It was killed by a signal that no launcher sends first.
    Crashed,
    /// It ended with an uncaught exception that has nothing to do with its peers.
    Raised,
    /// It logged such an exception, which may have been caught.
    Logged,
    /// Its launcher reported its exit. The first to exit is often a victim.
    Reported,
}

/// Something on which ranks should agree. Each rank's claim is the `value` of its [`Hit`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Topic {
    NcclVersion,
    /// The version of a second NCCL, which an engine may load beside PyTorch's.
    EngineNcclVersion,
    Network,
    Fingerprint,
    /// The number of the collective that timed out, and then what it was.
    TimedOut,
    /// How many collectives were enqueued, and then how many completed.
    Work,
}

/// A circumstance that is no fault by itself, but that the judge combines with others.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Fact {
    /// The job got beyond its start.
    Computes,
    WantsRdma,
    FindsNoRdma,
    CannotOpenRdma,
    /// `NCCL_NET` names a network that is not built into NCCL.
    WantsPlugin,
    SpansNodes,
    HasOneNode,
    BindsLocally,
    CannotConnect,
    UsesPeerToPeer,
    AvoidsPeerToPeer,
    RedirectsPeerToPeer,
    CmaTotal,
    CmaFree,
    /// An engine was allowed too little memory, which is the opposite of having taken too much.
    KvCacheTooSmall,
    /// An Xid that needs a reset. The hit's value is the GPU's PCI address.
    FatalXid,
    OtherXid,
    NamedAsLate,
    /// Another rank has told this one that a collective timed out.
    ToldOfTimeout,
    /// An engine waits for Ray to grant it GPUs.
    AwaitsGpus,
    HasWorkers,
    /// An engine's workers have not answered for minutes.
    AwaitsWorkers,
    /// A report of a loss or a gradient that is not finite, and not the first in a row.
    NonFiniteReport,
    Traceback,
    /// An exception as Python itself prints one, with no log level. The hit's value is its message.
    BareException,
    /// Python has printed an exception that it ignores, as it does while a program exits.
    IgnoredException,
    /// A hang-up, a time limit or a preemption ended the job.
    WasCutShort,
    /// The job was ended in the way that a user ends one.
    WasCancelled,
}

/// A line's place in the logs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Position {
    pub part: u32,
    pub line: u64,
}

/// The lines in which one process showed one clue.
#[derive(Clone, Debug)]
pub struct Hit {
    pub who: Identity,
    pub first: Position,
    pub last: Position,
    /// The text of the line that gave `value`.
    pub text: String,
    pub value: String,
    pub is_error: bool,
}

/// One log file, or one section of it that `head` or `tail` has headed with a name.
#[derive(Clone, Default)]
pub struct Part {
    file: String,
    likely_rank: Option<u32>,
    /// The host on which a shell prompt in the log says that commands ran.
    pub prompt_host: Option<HostId>,
    /// The number of the file's last line, if the part ends with it.
    pub end: Option<u64>,
    /// The number of the last line that shows the job making progress.
    pub progress: u64,
    /// Whether the program was told to stop while all was well. Engines then log errors that mean
    /// nothing.
    pub is_stopping: bool,
    /// For how many minutes since the last progress an engine's workers have not answered.
    pub silent_minutes: u32,
    /// How many reports since the last sound one have a loss or a gradient that is not finite.
    pub non_finite_reports: u32,
    /// Whether those reports are too many for an overflow that was skipped.
    pub has_diverged: bool,
    /// The number of the last line in which an engine was ready, before any failure.
    pub ready: u64,
    /// The numbers of the last few lines that report a sound loss or an engine's throughput.
    steps: VecDeque<u64>,
}

impl Part {
    /// Notes a line that reports a sound loss or an engine's throughput.
    pub fn step(&mut self, line: u64) {
        if self.steps.back() != Some(&line) {
            self.steps.push_back(line);
            self.steps.drain(..self.steps.len().saturating_sub(STEPS_TO_RECOVER));
        }
    }

    /// Whether an engine became ready after a line, or the job went on for many steps.
    pub fn has_recovered_from(&self, line: u64) -> bool {
        self.ready > line || (self.steps.len() == STEPS_TO_RECOVER && self.steps[0] > line)
    }
}

/// Everything that has been learned from the logs of one job.
#[derive(Clone, Default)]
pub struct Evidence {
    pub parts: Vec<Part>,
    pub rank_map: RankMap,
    pub ras: RasReports,
    pub nccl_tests: TestLaunches,
    /// The process that torchrun's summary is describing. Its host, rank and exit code come on
    /// separate lines.
    pub summarised: Identity,
    hits: BTreeMap<Clue, BTreeMap<Identity, Hit>>,
}

impl Evidence {
    pub fn begin_file(&mut self, name: &str) {
        self.ras.end_report();
        self.begin_part(name.into(), name);
    }

    pub fn begin_section(&mut self, name: &str) {
        if self.parts.len() < 1 << 16 {
            let file = self.part().file.clone();
            self.begin_part(file, name);
        }
    }

    fn begin_part(&mut self, file: String, name: &str) {
        let base = name.rsplit('/').next().unwrap_or(name);
        let rank = base.rsplit_once("rank").map(|it| it.1.trim_start_matches(['-', '_', '.']));
        let likely_rank = rank.and_then(leading);
        self.parts.push(Part { file, likely_rank, ..Part::default() });
        if let Some(rank) = likely_rank {
            let who = Identity { part: self.parts.len() as u32 - 1, ..Identity::default() };
            self.rank_map.learn(who, rank, GUESSED);
        }
    }

    pub fn part(&mut self) -> &mut Part {
        self.parts.last_mut().expect("a file has been begun")
    }

    pub fn position(&self, line: &Line) -> Position {
        Position { part: self.parts.len() as u32 - 1, line: line.number }
    }

    pub fn writer(&mut self, line: &Line) -> Identity {
        let prefix = line.prefix();
        Identity {
            part: self.position(line).part,
            host: prefix.host.and_then(|it| self.rank_map.host(it)),
            pid: prefix.pid,
            rank: prefix.rank,
            likely_rank: prefix.likely_rank.or(self.part().likely_rank),
        }
    }

    /// Records a clue about the line's writer.
    pub fn record(&mut self, clue: Clue, line: &Line) {
        self.record_value(clue, line, "");
    }

    /// Records that the line's writer has failed, unless it had been told to stop.
    pub fn record_failure(&mut self, line: &Line) {
        if !self.part().is_stopping {
            self.record(Clue::Failure, line);
        }
    }

    pub fn record_value(&mut self, clue: Clue, line: &Line, value: &str) {
        let who = self.writer(line);
        if let Some(rank) = who.rank {
            self.rank_map.learn(who, rank, GUESSED);
        }
        self.record_for(clue, who, line, value);
    }

    /// Records a clue about any process. A later value replaces an earlier one, since a log may
    /// hold several runs.
    pub fn record_for(&mut self, clue: Clue, who: Identity, line: &Line, value: &str) {
        let (at, value) =
            (self.position(line), &value[..value.floor_char_boundary(MAX_QUOTE_BYTES)]);
        let processes = self.hits.entry(clue).or_default();
        let has_room = processes.len() < MAX_HITS_PER_CLUE;
        let may_be_survived =
            matches!(clue, Clue::Of(_, Weight::Survivable | Weight::Secondary | Weight::Ambiguous));
        match processes.get_mut(&who) {
            // Not `==`: on empty strings, memcmp with AVX-512 takes longer than all else here.
            Some(known)
                if known.value.bytes().eq(value.bytes())
                    && (!may_be_survived || known.is_error || !line.is_error()) =>
            {
                known.last = at
            }
            None if !has_room => {}
            _ => drop(processes.insert(who, Hit::new(who, at, line, value))),
        }
    }

    /// The hits of a clue, in the order of the logs.
    pub fn hits(&self, clue: Clue) -> Vec<&Hit> {
        let mut all: Vec<_> = self.hits.get(&clue).into_iter().flat_map(BTreeMap::values).collect();
        all.sort_by_key(|it| (it.first, it.who));
        all
    }

    pub fn clues(&self) -> impl Iterator<Item = Clue> {
        self.hits.keys().copied()
    }

    pub fn has_failed(&self) -> bool {
        self.hits.contains_key(&Clue::Failure)
    }

    pub fn has(&self, fact: Fact) -> bool {
        self.hits.contains_key(&Clue::Fact(fact))
    }

    pub fn quote(&self, hit: &Hit) -> Quote {
        let file = self.parts[hit.first.part as usize].file.clone();
        Quote { file, line: hit.first.line, text: hit.text.clone() }
    }
}

impl Hit {
    pub fn new(who: Identity, at: Position, line: &Line, value: &str) -> Self {
        // A long line is quoted from shortly before its phrase.
        let slack = line.text.len().saturating_sub(MAX_QUOTE_BYTES);
        let start = line.before.len().saturating_sub(MAX_QUOTE_BYTES / 2).min(slack);
        let text = &line.text[line.text.ceil_char_boundary(start)..];
        let text = text[..text.floor_char_boundary(MAX_QUOTE_BYTES)].trim().into();
        Self { who, first: at, last: at, text, value: value.into(), is_error: line.is_error() }
    }
}
