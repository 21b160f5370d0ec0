//! What `doctor --json` printed.

use std::process::Command;

use ringkeeper_integration::Ran;
use serde::Deserialize;
use serde_json::Value;

#[derive(Debug, Deserialize)]
pub struct Report {
    pub checks: Vec<Check>,
    pub links: Vec<Value>,
}

#[derive(Debug, Deserialize)]
pub struct Check {
    pub name: String,
    pub node: Option<String>,
    pub status: String,
    pub detail: String,
    pub advice: Option<String>,
}

impl Report {
    /// Also holds it to its promises: a fix for all that is amiss, and exit code 1 for a fault.
    #[track_caller]
    pub fn of(doctor: &mut Command) -> Self {
        let ran = Ran::from(doctor.arg("--json").output().unwrap());
        let report: Self = serde_json::from_str(&ran.stdout).unwrap_or_else(|_| panic!("{ran:?}"));
        let mut amiss =
            report.checks.iter().filter(|it| ["warning", "fault"].contains(&&*it.status));
        assert!(amiss.all(|it| it.advice.is_some()), "{report:#?}");
        let has_fault = report.checks.iter().any(|it| it.status == "fault");
        assert_eq!(ran.code, Some(has_fault.into()), "{ran:?}");
        report
    }

    /// Each check of that name, as "n0 ok: detail".
    pub fn all(&self, name: &str) -> Vec<String> {
        let line = |it: &Check| {
            format!("{} {}: {}", it.node.as_deref().unwrap_or("all"), it.status, it.detail)
        };
        self.checks.iter().filter(|it| it.name == name).map(line).collect()
    }

    #[track_caller]
    pub fn expect(&self, name: &str, start: &str) {
        assert!(
            self.all(name).iter().any(|it| it.starts_with(start)),
            "{name}, {start}: {self:#?}"
        );
    }
}
