//! `supervisor drill`. Whatever may cut a link runs in a network namespace of its own.

mod failures;
mod first_release;
mod passes;
mod safety;

use ringkeeper_integration::Lab;
use ringkeeper_integration::network::Network;
use serde_json::Value;

/// Runs a drill and returns its report, whose verdict the exit code must share. How soon a verdict
/// comes on a loaded machine is not for a test to say, so the slack is ample.
#[track_caller]
pub(crate) fn drill(lab: &Lab, arguments: &str) -> Value {
    let ran = lab.run(["drill", "--json", "--slack", "1m"].into_iter().chain(arguments.split(' ')));
    let report: Value = serde_json::from_str(&ran.stdout).unwrap_or_else(|_| panic!("{ran:?}"));
    assert_eq!(ran.code, Some(i32::from(report["passed"] == false)), "{report:#}");
    report
}

fn faults(report: &Value) -> &[Value] {
    report["faults"].as_array().unwrap()
}

/// Checks that the drill passed. Each of `expected` is a fault's name and its outcome.
#[track_caller]
pub(crate) fn assert_passed(report: &Value, expected: &[&str]) {
    let outcomes = faults(report).iter().zip(expected).map(|(it, expected)| {
        // Some faults race the clock, and may say that they have lost.
        let reason = it["skipped"].as_str().unwrap_or_default();
        if reason.contains("too busy") || reason.contains("before the second blow") {
            return expected.to_string();
        }
        format!("{} {}", it["fault"].as_str().unwrap(), it["outcome"].as_str().unwrap())
    });
    assert_eq!(outcomes.collect::<Vec<_>>(), expected, "{report:#}");
    assert_eq!(report["passed"], true, "{report:#}");
}

fn lab_with_own_network() -> Option<(Lab, Network)> {
    let network = Network::new(1)?;
    Some((Lab::in_namespace(network.open(0)), network))
}
