//! What a status report says, whichever format it came in.

use std::fmt;

use serde::Serialize;

use super::{TextReader, json};

const MAX_SUSPECTS: usize = 1024;
const MAX_SUMMARY_LINES: usize = 8;

/// A RAS status report.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct Report {
    /// The version of the NCCL that answered.
    pub nccl_version: Option<String>,
    /// The ranks of the largest communicator. JSON names them all, and text only those that stand
    /// out.
    pub members: Vec<Member>,
    /// The processes in trouble, each once and the most serious first.
    pub suspects: Vec<Suspect>,
}

/// A process, as far as RAS identifies it.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct Member {
    /// The process's rank in the largest communicator that it is known to be in.
    pub rank: Option<u32>,
    /// The host's address on `NCCL_SOCKET_IFNAME`, never a name.
    pub host: Option<String>,
    /// The pid as the process sees it, which in a container is not as the host does.
    pub pid: Option<u32>,
}

/// A process that RAS finds in trouble.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Suspect {
    /// The process.
    #[serde(flatten)]
    pub member: Member,
    /// What is wrong with it.
    #[serde(flatten)]
    pub trouble: Trouble,
    /// The number of the line of a text report that names the suspect.
    #[serde(skip)]
    pub(crate) line: Option<u64>,
}

/// What RAS finds wrong with a process, the most serious first. A stopped process and a killed one
/// look alike.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(tag = "trouble", rename_all = "kebab-case")]
pub enum Trouble {
    /// RAS has given the process up for dead.
    Dead,
    /// No answer came from the process. Answers are relayed from rank to rank, so that of a healthy
    /// process can be lost along with a frozen one's.
    Unresponsive,
    /// The process is alive, but has aborted or destroyed a communicator that the others still use.
    Left,
    /// The process's communicator has an error.
    Failed {
        /// The error, in NCCL's words.
        error: String,
    },
    /// The process has launched fewer collectives than others. Any busy job shows this, so believe
    /// it only if a later report has the same counts.
    Behind {
        /// The kind of collective, such as `AllReduce`.
        function: String,
        /// How many the process has launched.
        launched: u64,
        /// How many the foremost rank has launched.
        others: u64,
    },
}

impl Report {
    /// Reads text or JSON. `None` if it is no report.
    pub fn parse(answer: &str) -> Option<Self> {
        if answer.trim_start().starts_with('{') {
            return json::parse(answer);
        }
        let mut reader = TextReader::default();
        answer.lines().zip(1..).for_each(|(line, number)| reader.read(number, line));
        reader.finish()
    }

    pub(super) fn new(
        nccl_version: Option<String>,
        members: Vec<Member>,
        mut candidates: Vec<Suspect>,
    ) -> Self {
        candidates.sort_by(|a, b| a.trouble.cmp(&b.trouble));
        candidates.truncate(MAX_SUSPECTS);
        let mut suspects: Vec<Suspect> = Vec::new();
        for mut suspect in candidates {
            // One process may drive several GPUs, so a rank that fits is kept.
            let same = || members.iter().filter(|it| it.is_same_process(&suspect.member));
            if let Some(member) = same().find(|it| it.rank == suspect.member.rank).or(same().next())
            {
                suspect.member = member.clone();
            }
            if suspects.iter().all(|it| it.member != suspect.member) {
                suspects.push(suspect);
            }
        }
        Self { nccl_version, members, suspects }
    }

    /// The suspects that have exactly the same trouble as in an earlier report.
    pub fn unchanged<'a>(&'a self, earlier: &'a Self) -> impl Iterator<Item = &'a Suspect> {
        let is_same = |a: &Suspect, b: &Suspect| (&a.member, &a.trouble) == (&b.member, &b.trouble);
        self.suspects.iter().filter(move |now| earlier.suspects.iter().any(|it| is_same(it, now)))
    }

    /// The suspects that are behind by exactly as much as in an earlier report.
    pub fn still_behind<'a>(&'a self, earlier: &'a Self) -> impl Iterator<Item = &'a Suspect> {
        self.unchanged(earlier).filter(|it| matches!(it.trouble, Trouble::Behind { .. }))
    }

    /// The suspects from which no answer came.
    pub fn unheard(&self) -> impl Iterator<Item = &Suspect> {
        self.suspects.iter().filter(|it| it.trouble <= Trouble::Unresponsive)
    }

    /// The report in a few short lines, each starting with "RAS".
    pub fn summary(&self) -> Vec<String> {
        let shown = self.suspects.iter().take(MAX_SUMMARY_LINES);
        let mut lines: Vec<_> = shown.map(|suspect| format!("RAS: {suspect}")).collect();
        match self.suspects.len() - lines.len() {
            0 if lines.is_empty() => {
                lines.push("RAS: every rank answers, with equal counts".into())
            }
            0 => {}
            more => lines.push(format!("RAS: and {more} more")),
        }
        lines
    }
}

impl Member {
    pub(super) fn is_same_process(&self, other: &Self) -> bool {
        self.pid.is_some() && (self.pid, &self.host) == (other.pid, &other.host)
    }
}

impl fmt::Display for Member {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match (self.rank, self.pid.zip(self.host.as_ref())) {
            (Some(rank), Some((pid, host))) => write!(f, "rank {rank} (pid {pid} on {host})"),
            (Some(rank), None) => write!(f, "rank {rank}"),
            (None, Some((pid, host))) => write!(f, "pid {pid} on {host}"),
            (None, None) => write!(f, "a rank that it does not name"),
        }
    }
}

impl fmt::Display for Suspect {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let member = &self.member;
        match &self.trouble {
            Trouble::Dead => write!(f, "{member} is considered dead"),
            Trouble::Unresponsive => write!(f, "{member} does not answer"),
            Trouble::Left => write!(f, "{member} has left its communicator"),
            Trouble::Failed { error } => write!(f, "{member} reports an error: {error}"),
            Trouble::Behind { function, launched, others } => {
                write!(f, "{member} has launched {launched} {function} operations, others {others}")
            }
        }
    }
}
