//! What a drill must leave alone, and put back.

use std::fs;
use std::process::Command;

use ringkeeper_host::process::Stat;
use ringkeeper_integration::{Lab, process, wait_for};

use super::{assert_passed, drill, faults, lab_with_own_network};

/// A job with timeouts so long that no verdict comes to end a fault.
const PATIENT: &str = "name = 'patient'\ncommand = ['test-rank', '--step-ms', '50']\nnodes = 2
    timeouts = { silent = '1h', collective = '1h' }";

#[test]
fn a_running_job_is_drilled_only_with_permission_and_no_other_is_touched() {
    let lab = Lab::new();
    lab.write("other.toml", "command = ['sleep', '600']");
    lab.write("job.toml", crate::ring_job(&[]).replacen("command", "name = 'ours'\ncommand", 1));
    for file in ["other.toml", "job.toml"] {
        assert_eq!(lab.run(["up", "--detach", file]).code, Some(0));
    }
    let job = |name: &str| {
        let is_it =
            |it: &ringkeeper_integration::json::Job| it.name == name && it.state == "running";
        wait_for("it to run", || lab.status().jobs.into_iter().find(is_it)).pids()
    };
    let (other, ours) = (job("other"), job("ours"));

    let ran = lab.run(["drill", "job.toml", "--faults", "kill"]);
    assert!(ran.code == Some(2) && ran.stderr.contains("--yes"), "{ran:?}");
    lab.write("namesake.toml", "name = 'ours'\ncommand = ['true']");
    let ran = lab.run(["drill", "namesake.toml", "--yes", "--faults", "kill", "--gap", "0s"]);
    assert_eq!(ran.code, Some(2), "{ran:?}");
    let ran = lab.run(["drill", "--yes", "--faults", "kill"]);
    assert!(ran.code == Some(2) && ran.stderr.contains("strikes the stress worker"), "{ran:?}");
    assert_eq!(job("ours"), ours);

    let report = drill(&lab, "job.toml --yes --faults kill,lost-node,kill-controller");
    assert_passed(&report, &["kill recovered", "lost-node skipped", "kill-controller skipped"]);
    assert_eq!(faults(&report)[1]["skipped"], r#"it would touch the job "other" too"#);
    assert!(report["notes"].to_string().contains("is left running on n0"), "{report:#}");
    assert_ne!(job("ours"), ours);
    assert_eq!(job("other"), other);

    // The incident of the first drill is not held against the second.
    assert_passed(&drill(&lab, "job.toml --yes --faults kill"), &["kill recovered"]);
}

#[test]
fn a_machine_can_forbid_drills() {
    let lab = Lab::new();
    fs::create_dir(lab.home()).unwrap();
    lab.write("home/no-drills", "");
    let ran = lab.run(["drill", "--faults", "kill"]);
    assert!(ran.code == Some(2) && ran.stderr.contains("forbids drills"), "{ran:?}");
    assert!(lab.status().jobs.is_empty());
}

#[test]
fn a_killed_drill_leaves_no_rank_frozen_and_no_link_cut() {
    let Some((lab, network)) = lab_with_own_network() else { return };
    lab.write("job.toml", PATIENT);
    assert_eq!(lab.run(["up", "job.toml", "--detach", "--local-nodes", "2"]).code, Some(0));
    let pids = lab.await_running_after(0).pids();
    let is_frozen = || pids.iter().any(|pid| Stat::of(*pid).unwrap().is_stopped());
    let rules = || {
        let listed = network.on(0, || Command::new("nft").args(["list", "ruleset"]).output());
        String::from_utf8(listed.unwrap().stdout).unwrap()
    };
    let is_cut = || {
        let rules = rules();
        let mut drops = rules.lines().filter(|rule| rule.ends_with("drop")).peekable();
        drops.peek().is_some() && drops.all(|rule| rule.contains("port "))
    };

    for (fault, is_at_work) in [("freeze", &is_frozen as &dyn Fn() -> bool), ("link-cut", &is_cut)]
    {
        let drill = lab.spawn(lab.command(["drill", "job.toml", "--yes", "--faults", fault]));
        wait_for(fault, || is_at_work().then_some(()));
        process::kill(drill.pid());
        wait_for("it to be undone", || (!is_at_work()).then_some(()));
    }
    assert!(!rules().contains("ringkeeper"));
    let step = lab.await_running_after(0).ranks[0].step;
    assert_eq!(lab.await_job("another step", |job| job.ranks[0].step > step).pids(), pids);
}

#[test]
fn a_job_that_a_drill_started_ends_with_it() {
    for (end, says) in [(process::kill as fn(u32), ""), (process::interrupt, "cut short")] {
        let lab = Lab::new();
        lab.write("job.toml", PATIENT);
        let mut drill =
            lab.spawn(lab.command(["drill", "job.toml", "--local-nodes=2", "--faults=freeze"]));
        let pids = lab.await_running_after(0).pids();
        wait_for("a frozen rank", || pids.iter().find(|pid| Stat::of(**pid).unwrap().is_stopped()));
        end(drill.pid());
        assert_ne!(drill.await_exit(), Some(0));
        assert!(drill.terminal().contains(says), "{}", drill.terminal());
        wait_for("all to end", || lab.processes().is_empty().then_some(()));
    }
}
