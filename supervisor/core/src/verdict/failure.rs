//! How one rank failed: by its own exit, by the death of a child, or by both.

use std::time::Duration;

use crate::signal::{DeadChild, Diagnosis, Ending, Exit, LOST_PEER_PHRASES, Process};
use crate::{Child, Culprit};

/// A rank that has an exit, a dead child, or both.
#[derive(Clone, Debug)]
pub(crate) struct Failure {
    pub rank: Culprit,
    exit: Option<Exit>,
    child: Option<DeadChild>,
    diagnosis: Diagnosis,
}

impl Failure {
    /// The failure of a process, if it has one. `exit` is the process's exit, if that is to count.
    pub fn of(rank: Culprit, process: &Process, exit: Option<&Exit>) -> Option<Self> {
        let (exit, child) = (exit.cloned(), process.dead_child.clone());
        let has_failed = exit.is_some() || child.is_some();
        has_failed.then(|| Self { rank, exit, child, diagnosis: process.diagnosis.clone() })
    }

    /// The time since the rank or its child died, whichever was first.
    pub fn age(&self) -> Duration {
        let (exit, child) = (self.exit.as_ref(), self.child.as_ref());
        exit.map(|it| it.age).max(child.map(|it| it.age)).unwrap_or_default()
    }

    pub fn grow_older(&mut self, by: Duration) {
        self.exit.iter_mut().for_each(|exit| exit.age += by);
        self.child.iter_mut().for_each(|child| child.age += by);
    }

    pub fn has_exited(&self) -> bool {
        self.exit.is_some()
    }

    /// Whether the rank cannot go on. Otherwise it has only lost a child that it may not need.
    pub fn is_certain(&self) -> bool {
        self.has_exited() || self.fatal_child().is_some()
    }

    /// Whether a later report of the same rank says more than this one.
    pub fn is_outdated_by(&self, later: &Self) -> bool {
        let says = |it: &Self| (it.has_exited(), it.is_certain(), it.named_child());
        later.is_certain() >= self.is_certain()
            && (says(self) != says(later) || self.diagnosis != later.diagnosis)
    }

    /// Whether the rank ended in a way that no peer's failure could have caused, such as SIGKILL.
    pub fn was_killed(&self) -> bool {
        let how = match self.fatal_child() {
            Some(child) => child.how.as_ref().filter(|_| !child.has_raised),
            None => self.exit.as_ref().filter(|_| !self.killed_itself()).map(|exit| &exit.how),
        };
        how.is_some_and(|how| !how.may_be_a_consequence())
    }

    pub fn complains_of_a_peer(&self) -> bool {
        // The keeper of an older version has no diagnosis, and only its last lines can tell.
        let complains = |line: &String| LOST_PEER_PHRASES.iter().any(|it| line.contains(it));
        let is_undiagnosed = self.child.is_none() && self.diagnosis.errors.is_empty();
        let mut last_lines = self.exit.iter().flat_map(|exit| &exit.last_lines);
        !self.was_killed()
            && (self.diagnosis.lost_a_peer || is_undiagnosed && last_lines.any(complains))
    }

    /// Whether the peer that the rank complains of is another rank, and not the other end of some
    /// other connection, such as an upload's.
    pub fn has_lost_a_rank(&self) -> bool {
        let mut last_lines = self.exit.iter().flat_map(|exit| &exit.last_lines);
        self.complains_of_a_peer()
            && match self.diagnosis.errors.first() {
                Some(root) => tells_of_a_lost_rank(root),
                None => last_lines.any(|line| tells_of_a_lost_rank(line)),
            }
    }

    /// Whether the rank exited with code 0, and lost no child.
    pub fn has_left(&self) -> bool {
        self.child.is_none() && self.exit.as_ref().is_some_and(|exit| exit.how == Ending::SUCCESS)
    }

    /// A victim's root error, as a line of evidence.
    pub fn complaint(&self) -> Option<String> {
        Some(format!("rank {}: {}", self.rank.rank?, self.diagnosis.errors.first()?))
    }

    /// Whether the child that this rank has outlived so far may be why `other` failed. Healthy
    /// programs lose children too, so that takes a failure with no explanation of its own.
    pub fn may_explain(&self, other: &Self) -> bool {
        let is_telling = self
            .child
            .as_ref()
            .is_some_and(|child| child.has_raised || matches!(child.how, Some(Ending::Signal(_))));
        let repeats_my_error =
            self.child.as_ref().is_some_and(|child| child.has_raised) && self.age() > other.age();
        !other.was_killed()
            && (!other.diagnosis.has_own_error || repeats_my_error)
            && (is_telling || other.has_left() || other.complains_of_a_peer())
    }

    /// The rank, with the child that failed.
    pub fn culprit(&self) -> Culprit {
        Culprit { child: self.named_child(), ..self.rank.clone() }
    }

    /// What happened to the rank, as the rest of a sentence that starts with its name.
    pub fn detail(&self) -> String {
        let ending = self.ending();
        let (Some(dead), Some(child)) = (&self.child, self.named_child()) else {
            let is_early = self.exit.as_ref().is_some_and(|exit| exit.how == Ending::SUCCESS);
            let early = if is_early { " while it was still needed" } else { "" };
            return format!("{}{early}", ending.unwrap_or_default());
        };
        let fate = match &dead.how {
            _ if dead.has_raised => "raised an exception".into(),
            Some(how) => how.to_string(),
            None => "died".into(),
        };
        match ending {
            Some(ending) => format!("{ending} after its child, {child}, {fate}"),
            None => format!("lost its child, {child}, which {fate}"),
        }
    }

    /// One line of evidence about a rank that is not to blame.
    pub fn as_victim(&self) -> String {
        format!("{} then {}", self.rank, self.ending().unwrap_or_else(|| self.detail()))
    }

    /// The rank's output and the causes that it shows, with the lines about its victims. Lists cut
    /// long evidence short, so the causes come first unless the output is brief and states every
    /// error.
    pub fn evidence(&self, victims: impl Iterator<Item = String>) -> Vec<String> {
        const BRIEF_LINES: usize = 8;
        let Diagnosis { errors, findings, .. } = &self.diagnosis;
        let findings = self.exit.as_ref().map_or(findings, |exit| &exit.findings).iter().cloned();
        let output: Vec<_> = self.output().collect();
        let is_stated = |error: &String| output.iter().any(|line| line.contains(error));
        if output.len() <= BRIEF_LINES && errors.iter().all(is_stated) {
            victims.chain(output).chain(findings).collect()
        } else {
            label_errors(errors).chain(findings).chain(victims).chain(output).collect()
        }
    }

    /// The rank's last lines, or the lines that led to its root error if a shutdown has buried
    /// that.
    fn output(&self) -> impl Iterator<Item = String> {
        let Diagnosis { context, .. } = &self.diagnosis;
        let shows_root =
            |exit: &&Exit| context.last().is_none_or(|it| exit.last_lines.contains(it));
        let lines = self.exit.as_ref().filter(shows_root).map_or(context, |exit| &exit.last_lines);
        let how = match &self.child {
            Some(child) => child.how.as_ref(),
            None => self.exit.as_ref().map(|exit| &exit.how),
        };
        quote(lines, how.filter(|_| self.was_killed()))
    }

    fn ending(&self) -> Option<String> {
        Some(match &self.exit.as_ref()?.how {
            _ if self.killed_itself() => "shut itself down with SIGKILL".into(),
            how => how.to_string(),
        })
    }

    fn killed_itself(&self) -> bool {
        self.diagnosis.killed_itself
            && self.exit.as_ref().is_some_and(|exit| exit.how == Ending::Signal(9))
    }

    fn fatal_child(&self) -> Option<&DeadChild> {
        self.child.as_ref().filter(|child| child.is_fatal)
    }

    fn named_child(&self) -> Option<Child> {
        let DeadChild { pid, title, how, has_raised, .. } = self.child.as_ref()?;
        let (signal, exit_code) = match how {
            // The launcher killed the child after its exception, which must not look like the OOM
            // killer.
            Some(Ending::Signal(9 | 15)) if *has_raised => (None, None),
            Some(Ending::Signal(signal)) => (Some(*signal), None),
            Some(Ending::Code(code)) => (None, Some(*code)),
            _ => (None, None),
        };
        let has_spoken =
            *has_raised || self.diagnosis.has_own_error && !matches!(signal, Some(9 | 15));
        let error = self.diagnosis.errors.first().filter(|_| has_spoken).cloned();
        Some(Child { pid: *pid, title: title.clone(), signal, exit_code, error })
    }
}

/// Whether a line is a collective library's complaint of a peer. Any program may print the C
/// library's words for that, so those count only beside such a library's name.
fn tells_of_a_lost_rank(line: &str) -> bool {
    const C_PHRASES: [&str; 2] = ["Connection reset by peer", "Broken pipe"];
    const LIBRARIES: [&str; 5] = ["gloo", "NCCL", "c10d", "TCPStore", "DistNetworkError"];
    let names_a_library = LIBRARIES.iter().any(|it| line.contains(it));
    let mut phrases = LOST_PEER_PHRASES.iter().filter(|it| line.contains(**it));
    phrases.any(|it| names_a_library || !C_PHRASES.contains(it))
}

/// The last lines of a process that ended as `how` says, as lines of evidence.
pub(super) fn quote<'a>(
    lines: &'a [String],
    how: Option<&Ending>,
) -> impl Iterator<Item = String> + use<'a> {
    // What a process printed before SIGKILL is seldom the cause, so little of it is shown.
    let shown = if how == Some(&Ending::Signal(9)) { 2 } else { usize::MAX };
    lines[lines.len().saturating_sub(shown)..].iter().map(|line| format!("| {line}"))
}

pub(super) fn label_errors(errors: &[String]) -> impl Iterator<Item = String> {
    let labels = ["root error"].into_iter().chain(std::iter::repeat("later error"));
    labels.zip(errors).map(|(label, error)| format!("{label}: {error}"))
}
