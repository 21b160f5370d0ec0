//! The logs here are made up, in the formats that the programs print.

mod blame;
mod causes;
mod files;
mod following;
mod healthy;
mod weighing;
mod wrapping;

use super::*;

/// Each line of a log may be indented.
fn explain(logs: &[(&str, &str)]) -> Vec<Finding> {
    let mut explainer = Explainer::default();
    for (name, log) in logs {
        let log: Vec<_> = log.lines().map(str::trim_start).collect();
        explainer.read(name, log.join("\n").as_bytes()).unwrap();
    }
    explainer.finish()
}

/// Such as "fault gpu-fault [2], warning socket-fallback []".
fn brief(findings: &[Finding]) -> String {
    let one = |it: &Finding| format!("{:?} {} {:?}", it.severity, it.cause.name(), it.ranks);
    findings.iter().map(one).collect::<Vec<_>>().join(", ").to_lowercase()
}

fn verdict(log: &str) -> String {
    brief(&explain(&[("job.log", log)]))
}
