//! What nodes and gateways observe. Durations are ages on the observer's own clock.

use std::collections::BTreeMap;
use std::fmt;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::{Epoch, NodeName, Rank, RunId, Slot, WallTime};

/// How gloo, NCCL, llama.cpp and the C library say that the other side went away. A rank that prints
/// one of these is a victim, both in a live verdict and to `supervisor explain`.
pub const LOST_PEER_PHRASES: &[&str] = &[
    "Connection closed by remote peer",
    "Connection closed by peer",
    "Connection reset by peer",
    "remote process exited",
    "ncclRemoteError",
    "Broken pipe",
    "failed to recv, got 0 bytes",
    "Failed to recv, got 0 bytes",
    "Remote RPC server crashed",
];

/// The [`Process::stopped_title`] of a rank whose keeper is stopped.
pub const KEEPER_TITLE: &str = "supervisor keeper";

/// All that a node knows, sent on every change and as its heartbeat.
#[derive(Clone, Debug, Default)]
pub struct Report {
    /// The node's name.
    pub name: NodeName,
    /// The id of the node's machine, which is the same for all nodes of one home folder.
    pub machine: String,
    /// The machine's host name.
    pub host: String,
    /// The process id of the node's daemon.
    pub pid: u32,
    /// A number that differs each time the daemon starts.
    pub incarnation: u64,
    /// The node's IP address on the ring's network.
    pub address: String,
    /// The UDP port on which the node receives probes.
    pub probe_port: u16,
    /// TCP ports that are free for a job to take.
    pub free_ports: Vec<u16>,
    /// The node's GPUs, as `CUDA_VISIBLE_DEVICES` would name them.
    pub gpus: Vec<String>,
    /// Whether the node only stands in for nodes that a job has lost.
    pub is_spare: bool,
    /// The processes that the node has launched, alive or ended.
    pub processes: BTreeMap<Slot, Process>,
    /// What the node's probes show of each peer.
    pub peers: BTreeMap<NodeName, Peer>,
    /// Whether each foreground command that the node was told to watch is alive.
    pub owners: BTreeMap<RunId, bool>,
    /// The pid of a process that is still there long after SIGKILL.
    pub unkillable: Option<u32>,
    /// The runs for which the node has parked a replacement process.
    pub parked: Vec<RunId>,
    /// What the node is waiting for before it launches each run's processes.
    pub holdups: BTreeMap<RunId, String>,
    /// Whether the machine's owner has forbidden drills on it.
    pub forbids_drills: bool,
    /// The time since the node's previous daemon last saw a live rank, if it ended with one.
    pub last_seen_age: Option<Duration>,
}

/// What the probes between a node and one other show.
#[derive(Clone, Copy, Debug, Default)]
pub struct Peer {
    /// The time since the peer was last heard, or since the node began to listen for it.
    pub silence: Duration,
    /// Whether the peer has ever been heard.
    pub was_heard: bool,
    /// How long the node has been sending probes to the peer without a pause.
    pub hailed_for: Duration,
}

/// Why a node that had no controller ended a run's ranks.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Abandonment {
    /// The reason, in words for a person.
    pub reason: String,
    /// The peer that had fallen silent, if that was the reason.
    pub lost: Option<NodeName>,
    /// The rank that was frozen, if that was the reason.
    pub frozen: Option<Rank>,
}

/// What a node observes of one process that it launched, and of that process's descendants.
#[derive(Clone, Debug, Default)]
pub struct Process {
    /// The process id. `None` if the process has not started.
    pub pid: Option<u32>,
    /// The time since the launch.
    pub age: Duration,
    /// How the process ended. `None` while it is alive.
    pub exit: Option<Exit>,
    /// The descendant that failed first.
    pub dead_child: Option<DeadChild>,
    /// What the process's output says of its failure.
    pub diagnosis: Diagnosis,
    /// The process, descendant or keeper that is stopped, if any is.
    pub stopped: Option<Stopped>,
    /// The title of the stopped process. An older node leaves it empty.
    pub stopped_title: String,
    /// The time since the last heartbeat, if the process gives any.
    pub heartbeat_age: Option<Duration>,
    /// The time since the process last did real work on the processor or a disk, or said that it
    /// was busy.
    pub idle: Duration,
    /// The last step that the process reported.
    pub step: Option<u64>,
    /// The time since `step` changed. An older node leaves it at zero.
    pub step_age: Duration,
    /// The time since the process first reported a step or finished a collective.
    pub first_progress_age: Option<Duration>,
    /// The collective counts of each of its communicators.
    pub counters: Vec<Counters>,
    /// What the rank says of itself, if it uses the SDK.
    pub sdk: Option<Sdk>,
    /// Why the node ended the process while it had no controller, if it did.
    pub abandoned: Option<Abandonment>,
    /// What is wrong with the machine under the process.
    pub alarm: Option<Alarm>,
    /// Whether the process listens on the port that the node was told to watch, and has answered
    /// the path that it was told to ask for.
    pub listens: bool,
    /// How far the start of an engine has come.
    pub start: crate::StartSignals,
    /// The total time that the process has spent in collectives.
    pub waited: Duration,
    /// The time since its GPUs last drew the power of real work, if they ever have.
    pub gpu_idle: Option<Duration>,
    /// The time since a compiler last ran under the process or it said that it was busy, if either
    /// has happened. Unlike use of the processor, this is never a sign of spinning in a hang.
    pub long_work_age: Option<Duration>,
    /// Lines that the process wrote for an incident's evidence, such as its stack. They are sent
    /// only while it seems to be in trouble.
    pub notes: Vec<String>,
    /// The pids of the process and its descendants as they see themselves, which differs in a
    /// container.
    pub own_pids: Vec<u32>,
    /// What NCCL's RAS last said through this rank.
    pub ras: Option<Ras>,
    /// The NCCL in the rank, once that has made a communicator. An older node never reports it.
    pub nccl: Option<Nccl>,
    /// How many of the GPUs that NVML reports on the rank uses.
    pub gpus_in_use: u32,
    /// Whether the process is a warm spare that was woken.
    pub started_warm: bool,
    /// The warnings of the checks that ran before the launch, and those about warm spares.
    pub warnings: Vec<String>,
}

/// What a node knows to be wrong with the machine under a rank.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Alarm {
    /// The kind of problem.
    pub cause: Cause,
    /// The problem, in words for a person.
    pub reason: String,
}

/// The kind of problem that an [`Alarm`] reports.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cause {
    /// Available memory is below the job's floor.
    Memory,
    /// A GPU has a fault that needs a reset.
    Gpu,
}

/// The NCCL in a rank, which is known by its listening on the rank's RAS port.
#[derive(Clone, Copy, Debug, Default)]
pub struct Nccl {
    /// The time since it was first seen.
    pub age: Duration,
    /// Whether the rank has ever published a counter.
    pub has_counted: bool,
}

/// What NCCL's RAS said when it was last asked through one rank.
#[derive(Clone, Debug, Default)]
pub struct Ras {
    /// The time since RAS was first asked.
    pub age: Duration,
    /// The answer in a few lines, for an incident's evidence.
    pub summary: Vec<String>,
    /// The processes that were behind, or had left a communicator, in two answers alike.
    pub suspects: Vec<Suspect>,
    /// The processes from which RAS had no answer. Some of them may be healthy.
    pub unheard: Vec<Suspect>,
}

/// A process that RAS finds missing or behind, as RAS knows it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Suspect {
    /// The rank in NCCL's communicator, which may differ from Ringkeeper's.
    pub rank: u32,
    /// The address by which NCCL knows the host.
    pub host: String,
    /// The process id, as the process sees it.
    pub pid: u32,
}

impl Process {
    /// Whether the process has not ended.
    pub fn is_alive(&self) -> bool {
        self.exit.is_none()
    }

    /// Whether the process exited with code 0 without being told to end.
    pub fn has_succeeded(&self) -> bool {
        self.exit.as_ref().is_some_and(|exit| exit.how == Ending::SUCCESS && !exit.ordered)
    }

    /// How long the process is known to have printed, read, written and computed next to nothing.
    /// Unlike `idle`, this does not take a wait for a disk that never answers for work.
    pub(crate) fn inactive_for(&self) -> Duration {
        self.start.inactive_for.min(self.gpu_idle.unwrap_or(Duration::MAX))
    }

    /// The time since the rank reported a step, or its process `pid` finished a collective.
    pub(crate) fn progress_age(&self, pid: u32) -> Option<Duration> {
        let own = self.counters.iter().filter(|it| it.pid == pid && it.finished > 0);
        // An older node times neither the first progress nor the steps.
        let step = self.step.and(self.first_progress_age).map(|_| self.step_age);
        own.map(|it| it.finished_age).chain(step).min()
    }

    /// Whether the script has destroyed the process groups that it worked in, as the hook shows.
    pub(crate) fn has_closed_its_groups(&self) -> bool {
        self.first_progress_age.is_some()
            && self.has_hook_counters()
            && self.counters.iter().all(|it| it.kind != CounterKind::Collectives)
    }

    /// Whether the process is a script with the hook that has made a process group.
    pub(crate) fn has_hook_counters(&self) -> bool {
        self.counters.iter().any(|it| it.source == CounterSource::Hook)
    }

    /// The most collectives or messages that the process has finished on one communicator.
    pub(crate) fn collectives(&self) -> u64 {
        self.counters.iter().map(|it| it.finished).max().unwrap_or(0)
    }

    /// How long the process has been stopped or without a heartbeat. Zero once it has ended.
    pub fn silence(&self) -> Duration {
        let stopped = self.stopped.map(|stopped| stopped.age);
        stopped.max(self.heartbeat_age).filter(|_| self.is_alive()).unwrap_or_default()
    }
}

/// The end of a process.
#[derive(Clone, Debug)]
pub struct Exit {
    /// The exit code or signal.
    pub how: Ending,
    /// Whether the process's keeper was ordered to end it.
    pub ordered: bool,
    /// The time since the process ended.
    pub age: Duration,
    /// The last lines of its output.
    pub last_lines: Vec<String>,
    /// The causes that its output shows, each with its fix.
    pub findings: Vec<String>,
}

/// The process under a rank that failed first, in the last few seconds. The rank may still live.
#[derive(Clone, Debug, Default)]
pub struct DeadChild {
    /// The child's process id.
    pub pid: u32,
    /// The first word of the child's command line.
    pub title: String,
    /// How the child ended. `None` if it has not, or if the kernel did not tell.
    pub how: Option<Ending>,
    /// The time since the child failed.
    pub age: Duration,
    /// Whether the child is one that an engine cannot work without. The death of any other child is
    /// no fault by itself, since healthy programs kill and replace their children.
    pub is_fatal: bool,
    /// Whether the child printed the root error. Its age then counts from that line.
    pub has_raised: bool,
}

/// What all of a rank's output says of its failure. The keepers of older versions say nothing.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Diagnosis {
    /// The errors in the output, with the root error first.
    pub errors: Vec<String>,
    /// The lines that end with the root error.
    pub context: Vec<String>,
    /// The causes that the output shows, for a rank that has not exited.
    pub findings: Vec<String>,
    /// Whether the root error has nothing to do with a peer.
    pub has_own_error: bool,
    /// Whether the root error says that a peer went away.
    pub lost_a_peer: bool,
    /// Whether the rank said that it would send itself SIGKILL, which is how SGLang shuts down.
    pub killed_itself: bool,
}

/// How a process ended.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Ending {
    /// It exited with this code.
    Code(i32),
    /// It was killed by this signal.
    Signal(i32),
    /// It could not be started, for this reason.
    NotStarted(String),
    /// Its keeper was killed, so its exit status is unknown.
    KeeperLost,
}

impl Ending {
    /// An exit with code 0.
    pub const SUCCESS: Self = Self::Code(0);

    /// Whether a program could end like this because a peer failed first: with an error code, by
    /// aborting, or on a broken pipe.
    pub fn may_be_a_consequence(&self) -> bool {
        matches!(self, Self::Code(_) | Self::Signal(6 | 13))
    }

    /// Whether the program ended itself: with a code, or by a signal that its own instructions raise
    /// (SIGILL, SIGTRAP, SIGABRT, SIGBUS, SIGFPE, SIGSEGV or SIGPIPE).
    pub(crate) fn is_own_doing(&self) -> bool {
        matches!(self, Self::Code(_) | Self::Signal(4..=8 | 11 | 13))
    }
}

impl fmt::Display for Ending {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const SIGNALS: [&str; 15] = [
            "HUP", "INT", "QUIT", "ILL", "TRAP", "ABRT", "BUS", "FPE", "KILL", "USR1", "SEGV",
            "USR2", "PIPE", "ALRM", "TERM",
        ];
        match self {
            Self::Code(code) => write!(f, "exited with code {code}"),
            Self::Signal(n @ 1..=15) => write!(f, "was killed by SIG{}", SIGNALS[*n as usize - 1]),
            Self::Signal(n) => write!(f, "was killed by signal {n}"),
            Self::NotStarted(reason) => write!(f, "could not start: {reason}"),
            Self::KeeperLost => f.write_str("ended when its keeper was killed"),
        }
    }
}

/// The process of a rank's tree that has been stopped for longest.
#[derive(Clone, Copy, Debug)]
pub struct Stopped {
    /// The stopped process's id.
    pub pid: u32,
    /// How long it has been stopped.
    pub age: Duration,
}

/// How far one process has come on one communicator.
#[derive(Clone, Debug, Default)]
pub struct Counters {
    /// The communicator's id, which is the same on all its ranks.
    pub communicator: u64,
    /// How many collectives the process has entered.
    pub entered: u64,
    /// How many collectives the process has finished.
    pub finished: u64,
    /// The last collective entered, in words that are equal on all ranks that entered the same.
    pub latest: Option<String>,
    /// The time since any count last changed.
    pub age: Duration,
    /// The time since `finished` last changed.
    pub finished_age: Duration,
    /// The process under the rank that counts, by the pid that it sees itself. An older node
    /// leaves it 0.
    pub pid: u32,
    /// Who counts.
    pub source: CounterSource,
    /// What is counted. For messages, the counts are of those in place of collectives.
    pub kind: CounterKind,
    /// How many collectives the host has put on the GPU's queue. Only the plugin knows of more than
    /// have been entered.
    pub enqueued: u64,
    /// How many of the collectives entered cannot finish before every rank has entered them. An
    /// older node does not say.
    pub synchronizing: Option<u64>,
}

/// The part of Ringkeeper that counts a process's collectives.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum CounterSource {
    /// An older node, plugin or SDK has not said.
    #[default]
    Unknown,
    /// The Rust SDK's communicator.
    Sdk,
    /// The NCCL plugin, which counts what the GPU does.
    Plugin,
    /// The Python hook, which counts what the host has asked for.
    Hook,
}

/// What a process's [`Counters`] count.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum CounterKind {
    /// The collectives of a communicator.
    #[default]
    Collectives,
    /// The messages sent to one peer, which counts its receives under the same id.
    Sends,
    /// The messages received from one peer, which counts its sends under the same id.
    Receives,
    /// Messages and other waits for no known peer, under an id that no other process uses.
    OtherWaits,
}

impl Counters {
    /// Whether the process is inside a collective.
    pub fn is_waiting(&self) -> bool {
        self.entered > self.finished
    }
}

/// What a rank that uses the SDK says of itself, in the newest epoch it has heard of.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Sdk {
    /// The newest epoch that the rank has heard of.
    pub epoch: Epoch,
    /// The rank's offer for that epoch's ring.
    pub offer: Option<Offer>,
    /// Whether the rank has joined the ring and restored its state.
    pub ready: bool,
    /// Why the ring broke, if it has.
    pub breakage: Option<Breakage>,
    /// What the rank is waiting for, if it has declared a wait. No timeout runs meanwhile.
    pub waiting_for: Option<String>,
    /// The newest checkpoint that the rank knows of.
    pub checkpoint: Option<Checkpoint>,
}

/// Where a rank listens and what it can do.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Offer {
    /// The address at which the rank accepts its peers.
    pub address: String,
    /// The version of the ring's protocol, which must be the same on all ranks.
    pub protocol: u32,
    /// The transports that the rank can use, in order of preference.
    pub transports: Vec<String>,
    /// Where the rank's buffers are: `host` or `device`.
    pub memory: String,
    /// The maker of the rank's device.
    #[serde(default)]
    pub vendor: String,
    /// The version of the rank's NCCL.
    #[serde(default)]
    pub library: String,
    /// The unique id from which an NCCL communicator is made.
    #[serde(default)]
    pub nccl_id: Vec<u8>,
}

/// A rank's report that its ring broke.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Breakage {
    /// The error, in words for a person.
    pub reason: String,
    /// The peer that the error concerns, if it is known.
    pub peer: Option<Rank>,
    /// Whether that peer entered a different collective.
    pub mismatch: bool,
}

/// A checkpoint that has been committed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Checkpoint {
    /// The step that it saves.
    pub step: u64,
    /// When it was committed.
    pub at: WallTime,
}

/// What a run's gateway reports.
#[derive(Clone, Debug, Default)]
pub struct Gateway {
    /// The URL at which the gateway listens.
    pub url: Option<String>,
    /// The newest epoch whose engine has answered.
    pub answered: Epoch,
    /// The newest epoch whose engine has given a new token.
    pub gave_token: Epoch,
    /// How many tokens the gateway has passed on since it started.
    pub tokens: u64,
    /// Whether any request is waiting for tokens.
    pub has_requests: bool,
    /// Set while the engine has work and does none.
    pub stall: Option<Stall>,
    /// Set once an engine has proved to be corrupt, until one proves not to be.
    pub corruption: Option<Corruption>,
    /// What a healthy engine answered to each of the gateway's test prompts.
    pub healthy_answers: BTreeMap<String, String>,
}

/// A gateway's finding that an engine answers its test prompts with garbage.
#[derive(Clone, Debug, Default)]
pub struct Corruption {
    /// The engine's epoch.
    pub epoch: Epoch,
    /// How long the check took that proved it.
    pub age: Duration,
    /// Lines for an incident's evidence.
    pub evidence: Vec<String>,
    /// Whether the engine gave a client anything other than garbage.
    pub has_served: bool,
}

/// A period in which an engine has had work, and shown no sign of doing it.
#[derive(Clone, Debug, Default)]
pub struct Stall {
    /// The engine's epoch.
    pub epoch: Epoch,
    /// How long the stall has lasted.
    pub age: Duration,
    /// Lines for an incident's evidence.
    pub evidence: Vec<String>,
}

impl Gateway {
    /// Merges a report. The epochs never go back, because a gateway that has been replaced may
    /// still send a late one.
    pub(crate) fn update(&mut self, news: Self) {
        let answered = self.answered.max(news.answered);
        *self = Self { answered, gave_token: self.gave_token.max(news.gave_token), ..news };
    }
}
