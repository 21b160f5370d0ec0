//! Finds the root cause of a failure in the logs of NCCL, PyTorch, engines, launchers and Linux.
//!
//! `input` makes any file text, `clean` makes that plain, and `scan` finds in it the phrases that
//! `rules` list. Each rule adds to the `evidence`, which is bounded however long the log. Only at the
//! end does `judge` weigh it, since a cause may be printed long after its consequences, or in
//! another file.

mod cause;
mod clean;
mod evidence;
mod finding;
mod follower;
mod input;
mod judge;
mod line;
mod nccl_tests;
mod phrase_matcher;
mod phrases;
mod rank_map;
mod ras_reports;
mod rules;
mod scan;
#[cfg(test)]
mod tests;

use std::io::{self, Read};

pub use cause::Cause;
pub use finding::{Finding, Quote, Severity};
pub use follower::{Follower, Origin, TreeKill, Trouble};
pub use input::decode;

use self::evidence::Evidence;
pub use crate::compat::explain::*;

/// Diagnoses the logs of one job.
#[derive(Default)]
pub struct Explainer(Evidence);

/// The error for a log that could not be read to its end.
#[derive(Debug, thiserror::Error)]
#[error("{error}")]
pub struct ReadError {
    /// How many lines were read first. They count as evidence.
    pub lines: u64,
    /// Why reading stopped.
    pub error: io::Error,
}

impl Explainer {
    /// Reads one log, and returns its number of lines.
    pub fn read(&mut self, name: &str, log: impl Read) -> Result<u64, ReadError> {
        self.0.begin_file(name);
        scan::scan(input::decode(log).map_err(|error| ReadError { lines: 0, error })?, &mut self.0)
    }

    /// Returns the findings, with the root cause first. Finding nothing does not mean that the job
    /// is healthy.
    pub fn finish(self) -> Vec<Finding> {
        judge::judge(self.0)
    }
}

/// The causes that a rank's last lines show. It leaves out that the rank exited, waited or was
/// stopped, which its node knows better.
pub fn annotate<'a>(lines: impl IntoIterator<Item = &'a str>) -> Vec<Finding> {
    let mut explainer = Explainer::default();
    let text = lines.into_iter().collect::<Vec<_>>().join("\n");
    // Only text that looks like a broken archive fails to be read, and that shows nothing.
    let _ = explainer.read("", text.as_bytes());
    annotations(explainer.finish())
}

fn annotations(mut findings: Vec<Finding>) -> Vec<Finding> {
    findings.retain(|it| {
        it.severity != Severity::Note
            && !matches!(it.cause, Cause::RankExited | Cause::RankStuck | Cause::StoppedFromOutside)
    });
    findings
}
