//! What a diagnosis says: a cause, who is to blame, and the lines that show it.

use std::fmt;

use serde::Serialize;

use super::Cause;

/// One cause that the logs show.
#[derive(Clone, Debug, Serialize)]
pub struct Finding {
    /// What went wrong.
    pub cause: Cause,
    /// How serious it is.
    pub severity: Severity,
    /// The ranks to blame. Empty if the log does not tell.
    pub ranks: Vec<u32>,
    /// The numbers of the lines in `evidence`.
    pub lines: Vec<u64>,
    /// What happened, in one sentence.
    pub summary: String,
    /// How to fix it.
    pub advice: String,
    /// The lines that show the cause.
    pub evidence: Vec<Quote>,
    /// Errors that only follow from this one.
    pub consequences: Vec<Quote>,
}

/// A line of a log.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Quote {
    /// The log's name.
    pub file: String,
    /// The line's number, from 1.
    pub line: u64,
    /// The line's text, shortened if it is long.
    pub text: String,
}

/// How serious a finding is, worst first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Severity {
    /// It made the job fail or hang.
    Fault,
    /// It may slow the job or make it fail.
    Warning,
    /// It is harmless, but worth knowing.
    Note,
}

/// Prints the finding as one line, for an incident's evidence.
impl fmt::Display for Finding {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}: {}. {}", self.cause.name(), self.summary, self.advice)
    }
}
