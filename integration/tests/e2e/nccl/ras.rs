//! When the stand-in NCCL's RAS is asked, what an incident gets from it, and what `status` says of
//! a job's signals.

use ringkeeper_integration::json::Incident;
use ringkeeper_integration::process::freeze;
use ringkeeper_integration::{Lab, Up, wait_for};

use super::has_evidence;
use super::plugin::start;

/// How many reports the ranks' RAS threads have been asked for.
fn queries(lab: &Lab) -> usize {
    lab.logs().matches("RAS is asked").count()
}

fn await_evidence(lab: &Lab, words: &str) -> Incident {
    wait_for(words, || lab.faults().into_iter().find(|it| has_evidence(it, words)))
}

/// Freezes rank 2 of a job that will wait for it, so that RAS has all the time that it needs.
fn with_frozen_rank(version: u32) -> (Up, Lab, u32) {
    let more = format!("STAND_IN_NCCL_VERSION = '{version}'\n[restart]\npatience = '10m'");
    let (up, lab, job) = start(&format!("{more}\n[timeouts]\ncollective = '10m'"));
    freeze(job.pids()[2]);
    (up, lab, job.pids()[2])
}

#[test]
fn ras_is_asked_twice_near_the_timeout_and_agrees_on_the_stuck_rank() {
    // The verdict does not wait for RAS. These timeouts leave it 10 s for two answers, even if
    // the stuck rank should look busy.
    let (_up, lab, job) = start("[timeouts]\ncollective = '20s'\nbusy = '20s'");
    let has_ras = lab.await_job("RAS to listen", |job| job.signals.contains(&"ras".into()));
    assert_eq!(has_ras.signals, ["processes", "counters", "ras"]);
    assert!(lab.run(["status"]).stdout.contains("signals: processes, counters, ras\n"));
    assert_eq!(queries(&lab), 0);

    lab.write("stuck-1", "");
    let incident = wait_for("the verdict", || lab.faults().pop());
    assert_eq!(incident.blame(), ("rank-stuck", vec![(1, job.pids()[1])]));
    assert!(has_evidence(&incident, "RAS agrees"), "{incident:?}");
    lab.await_running_after(1);
    assert_eq!(queries(&lab), 2);
}

#[test]
fn a_frozen_ranks_incident_gets_the_invalid_report_of_nccl_2_28() {
    let (_up, lab, pid) = with_frozen_rank(22809);
    let incident = await_evidence(&lab, "RAS agrees");
    assert_eq!(incident.blame(), ("rank-frozen", vec![(2, pid)]));
    let line = format!("RAS: rank 2 (pid {pid} on 127.0.0.1) does not answer");
    assert!(incident.evidence.contains(&line), "{incident:?}");
}

#[test]
fn an_nccl_that_a_query_can_crash_is_not_asked() {
    let (_up, lab, _) = with_frozen_rank(22606);
    await_evidence(&lab, "RAS was not asked");
    assert_eq!(queries(&lab), 0);
}

#[test]
fn ranks_that_use_nccl_and_publish_no_counter_are_warned_of() {
    let more = "NCCL_PROFILER_PLUGIN = 'libtheirs.so'\n[timeouts]\ncollective = '1s'";
    let (up, lab, _) = start(more);
    let warning = "NCCL runs in ranks 0, 1 and 2 and publishes no counters";
    let job =
        lab.await_job("the warning", |job| job.warnings.iter().any(|it| it.contains(warning)));
    assert_eq!(job.signals, ["processes", "ras"]);
    up.await_text("publishes no counters");
}
