//! Jobs that do not survive, which a drill must say.

use ringkeeper_integration::{Lab, repository, wait_for};

use super::{drill, faults};
use crate::shell_job;

/// Kills a rank that runs `again` the second time, and returns the kinds of problem that the drill finds.
fn problems(again: &str, flags: &str) -> Vec<String> {
    let lab = Lab::new();
    let script = format!("mkdir once 2>/dev/null && exec test-rank; {again}");
    lab.write("job.toml", shell_job(1, &script) + "restart.budget = 1");
    let report = drill(&lab, format!("job.toml --faults kill {flags}").trim());
    assert_eq!(report["passed"], false);
    wait_for("all to end", || lab.processes().is_empty().then_some(()));
    let problems = [&faults(&report)[0], &report].map(|it| it["problems"].as_array().unwrap());
    problems.into_iter().flatten().map(|it| it["kind"].as_str().unwrap().into()).collect()
}

#[test]
fn a_job_that_hangs_after_its_restart_fails() {
    assert_eq!(problems("exec sleep 600", "--patience 3s"), ["hang"]);
}

#[test]
fn a_job_that_may_restart_and_does_not_come_back_fails() {
    assert!(problems("exit 3", "").contains(&"not-recovered".into()));
}

#[test]
fn a_job_that_shows_no_progress_and_fails_soon_after_its_restart_fails() {
    let lab = Lab::new();
    let script = "mkdir once 2>/dev/null && exec sleep 600; sleep 1; exit 3";
    lab.write("job.toml", shell_job(1, script) + "restart.budget = 1");
    assert_eq!(drill(&lab, "job.toml --faults kill")["passed"], false);
}

#[test]
fn a_job_that_first_shows_counters_after_its_restart_must_make_progress() {
    let lab = Lab::new();
    let page =
        std::fs::read_to_string(repository("worker/python/hook/ringkeeper_hook/page.py")).unwrap();
    lab.write("page.py", page);
    let hang = "import os, page, time
page.Page(os.environ['RINGKEEPER_PAGE']).count(page.COLLECTIVES, 1, 1, 1)
time.sleep(600)";
    lab.write("hang.py", hang);
    let script = "mkdir once 2>/dev/null && exec sleep 600; exec python3 hang.py";
    lab.write("job.toml", shell_job(1, script));
    let report = drill(&lab, "job.toml --faults kill --patience 3s");
    assert_eq!(faults(&report)[0]["problems"][0]["kind"], "hang", "{report:#}");
}

#[test]
fn a_wrong_result_fails_though_the_job_goes_on() {
    assert_eq!(problems("echo WRONG RESULT; exec test-rank", ""), ["wrong-result"]);
}

#[test]
fn a_job_that_ends_before_the_first_fault_is_shown_with_its_last_lines() {
    let lab = Lab::new();
    let job = "command = ['true']\nprepare = ['sh', '-c', 'echo no $((6 * 7)); exit 3']";
    lab.write("job.toml", format!("{job}\nrestart.budget = 0"));
    let ran = lab.run(["drill", "job.toml"]);
    assert!(ran.code == Some(1) && ran.stderr.contains("before the first fault"), "{ran:?}");
    assert!(ran.stderr.contains("] no 42"), "{ran:?}");
}

#[test]
fn a_drill_that_could_inject_nothing_does_not_pass() {
    let report = drill(&Lab::new(), "--faults etcd-down,kill-gateway --duration 1h");
    assert_eq!((&report["passed"], faults(&report).len()), (&false.into(), 2));
}

#[test]
fn bad_input_is_refused_with_its_fix() {
    let lab = Lab::new();
    lab.write("job.toml", "command = ['no-such-program']");
    lab.write("file", "");
    for (arguments, advice) in [
        ("--faults explode", "the faults are kill, freeze, pause"),
        ("--duration 5", "such as 500ms"),
        ("--report file/out", "a folder that you may write"),
        ("missing.toml", "Name a job file"),
        ("job.toml", "is not on PATH"),
    ] {
        let ran = lab.run(["drill"].into_iter().chain(arguments.split(' ')));
        assert!(ran.code == Some(2) && ran.stderr.contains(advice), "{arguments}: {ran:?}");
    }
}
