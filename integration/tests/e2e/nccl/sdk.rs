//! The stress worker, with its buffers on GPUs and NCCL between them.

use std::fs;

use ringkeeper_integration::process::{freeze, is_alive, kill};
use ringkeeper_integration::{Lab, wait_for};

use super::{SHORT_TIMEOUTS, STRESS, await_stepping_after, has_evidence, stand_in_job};

#[test]
fn every_collective_is_right() {
    let lab = Lab::new();
    let script = format!("{STRESS} --steps 30 --pace 0s --elements 1001");
    let mut up = lab.up(&stand_in_job(&lab, &script));
    assert_eq!(up.await_exit(), Some(0));
    let logs = lab.logs();
    assert_eq!(logs.matches("in device memory, over nccl").count(), 3, "{logs}");
    assert_eq!(logs.matches("every result was right").count(), 3, "{logs}");
    assert!(lab.faults().is_empty());
}

#[test]
fn survivors_abort_and_re_form_through_kill_freeze_stuck_and_mismatch() {
    let lab = Lab::new();
    let _up = lab.up(&(stand_in_job(&lab, STRESS) + SHORT_TIMEOUTS));
    lab.await_job("a checkpoint", |job| job.checkpoint.is_some());
    let mut job = await_stepping_after(&lab, 0);
    // Rank 0 makes the id, so it gets a fault too.
    for (rank, fault, kind) in [
        (0, "kill", "rank-exited"),
        (1, "freeze", "rank-frozen"),
        (2, "stuck", "rank-stuck"),
        (1, "mismatch", "mismatch"),
    ] {
        let (before, known) = (job.pids(), lab.faults().len());
        match fault {
            "kill" => kill(before[rank]),
            "freeze" => freeze(before[rank]),
            order => drop(lab.write(&format!("rank-{rank}"), order)),
        }
        job = await_stepping_after(&lab, job.epoch);

        let [incident] = &lab.faults()[known..] else { panic!("{fault}: {:?}", lab.faults()) };
        assert_eq!(incident.blame(), (kind, vec![(rank as u32, before[rank])]));
        let replaced: Vec<_> = (0..3).filter(|&rank| job.pids()[rank] != before[rank]).collect();
        assert_eq!(replaced, [rank], "{fault}");
    }
    let logs = lab.logs();
    assert!(!logs.contains("WRONG RESULT") && !logs.contains("over tcp"), "{logs}");
    assert_eq!(logs.matches("starts after step 0,").count(), 3, "later rings restore: {logs}");
}

#[test]
fn the_stress_worker_notices_a_wrong_sum() {
    let lab = Lab::new();
    let more = "STAND_IN_NCCL_LOSES_A_TERM = '1'\n[restart]\nbudget = 0";
    assert_eq!(lab.up(&(stand_in_job(&lab, STRESS) + more)).await_exit(), Some(1));
    assert!(lab.logs().contains("WRONG RESULT: the all-reduce of step 1"));
    assert!(has_evidence(&lab.faults()[0], "code 70"), "{:?}", lab.faults());
}

#[test]
fn a_rank_whose_abort_hangs_kills_itself() {
    let lab = Lab::new();
    let script = format!("[ $RANK = 1 ] && export STAND_IN_NCCL_HANG_IN_ABORT=trap; {STRESS}");
    // With such patience, it is not the supervisor that ends the rank.
    let _up = lab.up(&(stand_in_job(&lab, &script) + "[timeouts]\ncollective = '1h'"));
    let before = await_stepping_after(&lab, 0).pids();
    lab.write("trap", "");
    kill(before[2]);

    wait_for("rank 1 to end", || (!is_alive(before[1])).then_some(()));
    assert_eq!(await_stepping_after(&lab, 1).pids()[0], before[0]);
    assert!(lab.logs().contains("NCCL's abort has hung"));
}

#[test]
fn a_parked_copy_waits_for_its_turn_and_then_replaces_the_rank() {
    let lab = Lab::new();
    let script =
        format!("[ $RANK = 1 -a -n \"$RINGKEEPER_PARKED\" ] && echo $$ >>parked; {STRESS}");
    let _up = lab.up(&(stand_in_job(&lab, &script) + "[restart]\nwarm = true"));
    let read_pid = || fs::read_to_string(lab.path("parked")).ok()?.trim().parse::<u32>().ok();
    let parked = wait_for("a parked copy", read_pid);
    kill(await_stepping_after(&lab, 0).pids()[1]);
    assert_eq!(await_stepping_after(&lab, 1).pids()[1], parked);
    assert_eq!(lab.faults().len(), 1);
}
