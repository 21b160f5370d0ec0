//! Ranks that use the SDK: survivors keep their process, and only the culprit is replaced.

use std::time::Duration;

use ringkeeper_integration::json::Job;
use ringkeeper_integration::process::{freeze, kill, thaw};
use ringkeeper_integration::{Lab, wait_for};

use crate::ring_job;

/// Waits until the ring has taken steps in an epoch after `epoch`.
fn await_stepping_after(lab: &Lab, epoch: u64) -> Job {
    let step = |job: &Job| job.ranks.iter().map(|rank| rank.step).min().flatten();
    let from = step(&lab.await_running_after(epoch));
    lab.await_job("more steps", |job| job.state == "running" && step(job) > from)
}

fn replaced(before: &Job, after: &Job) -> Vec<usize> {
    (0..before.ranks.len()).filter(|rank| before.pids()[*rank] != after.pids()[*rank]).collect()
}

#[test]
fn any_rank_may_be_killed_or_frozen() {
    let lab = Lab::new();
    let _up = lab.up(&ring_job(&[]));
    let mut job = await_stepping_after(&lab, 0);
    for (fault, kind) in [(kill as fn(u32), "rank-exited"), (freeze, "rank-frozen")] {
        for rank in 0..3 {
            let (before, known) = (job, lab.faults().len());
            fault(before.pids()[rank]);
            job = await_stepping_after(&lab, before.epoch);

            assert_eq!(replaced(&before, &job), [rank]);
            let [incident] = &lab.faults()[known..] else { panic!("{:?}", lab.faults()) };
            assert_eq!(incident.blame(), (kind, vec![(rank as u32, before.pids()[rank])]));
        }
    }
}

#[test]
fn killing_every_rank_at_once_is_one_incident() {
    let lab = Lab::new();
    let _up = lab.up(&ring_job(&[]));
    let pids = await_stepping_after(&lab, 0).pids();
    // Stopped first, so that none outlives the others even if this thread is descheduled.
    pids.iter().copied().for_each(freeze);
    pids.iter().copied().for_each(kill);
    await_stepping_after(&lab, 1);

    let [incident] = &lab.faults()[..] else { panic!("{:?}", lab.faults()) };
    assert_eq!(incident.blame(), ("rank-exited", (0..).zip(pids).collect()));
}

#[test]
fn a_rank_that_misbehaves_is_named_and_replaced() {
    let cases = [
        ("hang", "rank-stuck"),
        ("mismatch", "mismatch"),
        ("leave", "rank-exited"),
        ("crash", "rank-exited"),
    ];
    for (fault, kind) in cases {
        let lab = Lab::new();
        let _up =
            lab.up(&ring_job(&["--fault", fault, "--rank", "1", "--at", "20", "--once", "done"]));
        let after = await_stepping_after(&lab, 1).pids();

        let [incident] = &lab.faults()[..] else { panic!("{fault}: {:?}", lab.faults()) };
        let (found, culprits) = incident.blame();
        assert!(
            found == kind && matches!(culprits[..], [(1, pid)] if pid != after[1]),
            "{incident:?}"
        );
        assert_eq!(incident.action, "replace rank 1 and re-form the ring");
    }
}

#[test]
fn a_rank_that_is_visibly_working_gets_the_longer_timeout() {
    let lab = Lab::new();
    let _up = lab
        .up(&(ring_job(&["--fault", "spin", "--rank", "2", "--at", "5", "--once", "done"])
            + "busy = '4s'"));
    await_stepping_after(&lab, 1);
    let incident = &lab.faults()[0];
    assert_eq!((incident.kind.as_str(), incident.culprits[0].rank), ("rank-stuck", Some(2)));
    assert!(incident.detected_after_ms >= 4000, "{incident:?}");
}

#[test]
fn a_rank_that_says_it_is_busy_is_waited_for() {
    let lab = Lab::new();
    let mut up =
        lab.up(&ring_job(&["--fault", "busy:3500", "--rank", "1", "--at", "5", "--steps", "100"]));
    assert_eq!(up.await_exit(), Some(0));
    assert_eq!(lab.status().jobs[0].epoch, 1);
    assert!(lab.faults().is_empty());
}

#[test]
fn a_one_second_freeze_is_jitter_and_restarts_nothing() {
    let lab = Lab::new();
    let _up = lab.up("command = ['test-rank']\nranks_per_node = 3");
    let before = await_stepping_after(&lab, 0);
    freeze(before.pids()[1]);
    // The sleep is the fault.
    std::thread::sleep(Duration::from_secs(1));
    thaw(before.pids()[1]);

    let jitter = ("jitter", vec![(1, before.pids()[1])]);
    wait_for("the jitter", || lab.incidents().into_iter().find(|it| it.blame() == jitter));
    let after = await_stepping_after(&lab, 0);
    assert_eq!((after.epoch, after.pids()), (1, before.pids()));
    assert!(lab.faults().is_empty());
}

#[test]
fn steps_that_only_repeat_do_not_refill_the_budget() {
    let lab = Lab::new();
    let mut up = lab.up(&(ring_job(&["--fault", "crash", "--at", "20"]) + "[restart]\nbudget = 2"));
    assert_eq!(up.await_exit(), Some(1));
    assert_eq!(lab.faults().len(), 3);
    assert!(up.terminal().contains("| crashing on purpose"));
}
