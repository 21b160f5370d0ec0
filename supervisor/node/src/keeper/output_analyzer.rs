//! Keeps what an incident will need of a rank's output: its last lines, its root error, and the
//! phases of an engine's start.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use ringkeeper_core::StartPhase;
use ringkeeper_fabric::explain::{Follower, Origin, TreeKill, Trouble};
use ringkeeper_host::log::strip_escapes;

use super::protocol::Diagnosis;
use super::start_marks::StartMarks;

const LAST_LINES: usize = 40;
const LAST_LINE_CHARS: usize = 400;

#[derive(Default)]
pub(super) struct OutputAnalyzer {
    follower: Follower,
    last_lines: VecDeque<String>,
    /// The last lines at the time of the root error.
    context: Vec<String>,
    /// What the last diagnosis was made from.
    diagnosed: (Option<Trouble>, Option<TreeKill>, Option<String>),
    start_marks: StartMarks,
    /// Whether a phase has begun since the marks were last asked for.
    has_new_mark: bool,
}

impl OutputAnalyzer {
    pub fn read(&mut self, line: &str) {
        let line = strip_escapes(line);
        self.last_lines.push_back(line.chars().take(LAST_LINE_CHARS).collect());
        self.last_lines.drain(..self.last_lines.len().saturating_sub(LAST_LINES));
        if self.follower.read(Instant::now(), &line) {
            self.context = self.last_lines();
        }
    }

    /// Notes whether a line, or a frame of a progress bar, begins a phase of an engine's start.
    pub fn look_for_phase(&mut self, text: &str) {
        self.has_new_mark |= self.start_marks.read(text, Instant::now());
    }

    /// Each phase that has begun, with the time from `started` until then.
    pub fn start_marks(&mut self, started: Instant) -> Vec<(StartPhase, Duration)> {
        self.has_new_mark = false;
        self.start_marks.since(started)
    }

    pub fn last_lines(&self) -> Vec<String> {
        self.last_lines.iter().cloned().collect()
    }

    /// The causes that all of the output shows, each with its fix.
    pub fn findings(&self) -> Vec<String> {
        self.follower.findings().iter().map(ToString::to_string).collect()
    }

    /// Whether a diagnosis or the marks of the start would now differ from the last.
    pub fn has_changed(&self) -> bool {
        let (follower, (trouble, tree_kill, file)) = (&self.follower, &self.diagnosed);
        self.has_new_mark
            || (follower.trouble(), follower.tree_kill(), follower.rendezvous_file())
                != (trouble.as_ref(), *tree_kill, file.as_deref())
    }

    pub fn diagnose(&mut self) -> Diagnosis {
        let (trouble, tree_kill) = (self.follower.trouble(), self.follower.tree_kill());
        let file = self.follower.rendezvous_file().map(String::from);
        self.diagnosed = (trouble.cloned(), tree_kill, file.clone());
        let without_errors = Diagnosis {
            tree_kill: tree_kill.map(|it| it.at.elapsed()),
            kills_itself: tree_kill.is_some_and(|it| it.includes_itself),
            rendezvous_file: file.map(Into::into),
            ..Diagnosis::default()
        };
        let Some(trouble) = trouble else { return without_errors };
        Diagnosis {
            errors: trouble.errors.clone(),
            context: trouble.root_line.map(|_| self.context.clone()).unwrap_or_default(),
            findings: if trouble.is_fatal { self.findings() } else { Vec::new() },
            began: Some(trouble.began.elapsed()),
            latest: Some(trouble.latest.elapsed()),
            is_fatal: trouble.is_fatal,
            raiser: trouble.raiser,
            has_own_error: trouble.origin == Origin::Own,
            lost_a_peer: trouble.origin == Origin::Peer,
            ..without_errors
        }
    }
}
