//! What a selftest found, as one JSON document and as a folder for a bug report.

use std::collections::BTreeMap;
use std::path::Path;
use std::time::Duration;
use std::{fs, io};

use ringkeeper_client::Failure;
use ringkeeper_client::bundle::Redactor;
use ringkeeper_proto::millis;
use serde::Serialize;

const FORMAT: u32 = 1;

/// All that a selftest found. Every secret that could be recognised is removed.
#[derive(Debug, Serialize)]
pub struct Report {
    /// The version of this document's shape.
    pub format: u32,
    /// The version of Ringkeeper.
    pub version: &'static str,
    /// How long the selftest took.
    pub duration_ms: u64,
    /// The checks that were selected, in the order of the catalog.
    pub checks: Vec<CheckResult>,
}

/// How one check came out.
#[derive(Debug, Serialize)]
pub struct CheckResult {
    /// The check's name.
    pub name: &'static str,
    /// Whether it passed.
    pub status: Status,
    /// What it found, or why it was skipped. A failure may take several lines.
    pub detail: String,
    /// How long it took.
    pub duration_ms: u64,
    /// Its jobs, their output and incidents, and their ranks' notes, by file name.
    #[serde(skip)]
    pub(crate) files: BTreeMap<String, String>,
}

/// Whether a check passed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, strum::Display)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum Status {
    /// It ran, and all was as it should be.
    Passed,
    /// Something was wrong, or its time ran out.
    Failed,
    /// It does not apply here, and proves nothing.
    Skipped,
}

/// A check's finding if it passed, and otherwise why it did not.
pub(crate) type Outcome<T = String> = Result<T, NotPassed>;

#[derive(Debug, PartialEq)]
pub(crate) enum NotPassed {
    Failed(String),
    Skipped(String),
}

impl From<Failure> for NotPassed {
    fn from(failure: Failure) -> Self {
        Self::Failed(failure.to_string())
    }
}

/// Fails the check with a message unless the condition holds.
macro_rules! require {
    ($holds:expr, $($message:tt)+) => {
        if !$holds {
            return Err($crate::report::NotPassed::Failed(format!($($message)+)));
        }
    };
}
pub(crate) use require;

impl CheckResult {
    pub(crate) fn new(name: &'static str, outcome: Outcome, took: Duration) -> Self {
        let (status, detail) = match outcome {
            Ok(detail) => (Status::Passed, detail),
            Err(NotPassed::Failed(detail)) => (Status::Failed, detail),
            Err(NotPassed::Skipped(detail)) => (Status::Skipped, detail),
        };
        Self { name, status, detail, duration_ms: millis(took), files: BTreeMap::new() }
    }

    pub(crate) fn redact(&mut self, redactor: &Redactor) {
        for text in self.files.values_mut().chain([&mut self.detail]) {
            *text = redactor.clean(text);
        }
    }
}

impl Report {
    pub(crate) fn new(checks: Vec<CheckResult>, took: Duration) -> Self {
        let version = env!("CARGO_PKG_VERSION");
        Self { format: FORMAT, version, duration_ms: millis(took), checks }
    }

    /// How many checks have this status.
    pub fn count(&self, status: Status) -> usize {
        self.checks.iter().filter(|check| check.status == status).count()
    }

    /// Writes `selftest.json` into `folder`, beside a folder for each check that ran.
    pub fn write(&self, folder: &Path) -> io::Result<()> {
        fs::write(folder.join("selftest.json"), serde_json::to_string_pretty(self)? + "\n")?;
        for check in self.checks.iter().filter(|check| !check.files.is_empty()) {
            let folder = folder.join(check.name);
            fs::create_dir_all(&folder)?;
            for (name, text) in &check.files {
                // The name came from a node, and must not lead out of the folder.
                fs::write(folder.join(name.replace('/', "_")), text)?;
            }
        }
        Ok(())
    }
}
