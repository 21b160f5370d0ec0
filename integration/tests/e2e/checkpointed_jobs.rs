//! Jobs that checkpoint through the SDK, on a store that comes and goes.

use std::fs;
use std::os::unix::fs::symlink;

use ringkeeper_integration::json::Job;
use ringkeeper_integration::process::{freeze, kill};
use ringkeeper_integration::{Lab, Up, wait_for};

fn up(lab: &Lab, ranks: u32) -> Up {
    let store = "[checkpoint]\nstore = 'mount/store'";
    lab.up(&format!("command = ['checkpointing-rank']\nranks_per_node = {ranks}\n{store}"))
}

/// Points `mount` at a real folder, or at a file, below which every request fails.
fn set_store_reachable(lab: &Lab, reachable: bool) {
    fs::create_dir_all(lab.path("disk")).unwrap();
    lab.write("nothing", "");
    symlink(if reachable { "disk" } else { "nothing" }, lab.path("mount.new")).unwrap();
    fs::rename(lab.path("mount.new"), lab.path("mount")).unwrap();
}

fn await_checkpoint_after(lab: &Lab, before: Option<&Job>) -> Job {
    let step = |job: &Job| job.checkpoint.as_ref().map(|checkpoint| checkpoint.step);
    lab.await_job("a newer checkpoint", |job| {
        job.state == "running" && step(job) > before.and_then(step)
    })
}

fn await_logged(lab: &Lab, text: &str, times: usize) {
    wait_for(text, || (lab.logs().matches(text).count() >= times).then_some(()));
}

#[test]
fn a_job_waits_for_its_store_and_then_status_shows_the_newest_checkpoint() {
    let lab = Lab::new();
    set_store_reachable(&lab, false);
    let _up = up(&lab, 3);
    let waiting = lab.await_job("the job to wait for its store", |job| {
        let reason = job.reason.as_deref().unwrap_or_default();
        job.state == "waiting" && reason.contains("cannot use the checkpoint store")
    });

    set_store_reachable(&lab, true);
    let running = await_checkpoint_after(&lab, None);
    assert_eq!((running.epoch, running.pids()), (waiting.epoch, waiting.pids()));
    assert!(lab.faults().is_empty());
    let status = lab.run(["status"]).stdout;
    assert!(status.contains("newest checkpoint: step ") && status.contains(" old"), "{status}");
}

#[test]
fn with_the_store_down_a_job_warns_runs_on_and_recovers_from_memory() {
    let lab = Lab::new();
    set_store_reachable(&lab, true);
    let _up = up(&lab, 1);
    let before = await_checkpoint_after(&lab, None);

    set_store_reachable(&lab, false);
    await_logged(&lab, "failed; earlier ones are intact", 2);
    let age = |job: &Job| job.checkpoint.as_ref().unwrap().age_ms;
    let stale = lab.await_job("the checkpoint to age", |job| age(job) > 500);
    assert_eq!((stale.state.as_str(), stale.pids()), ("running", before.pids()));

    kill(before.pids()[0]);
    let recovered = lab.await_running_after(before.epoch);
    await_logged(&lab, "restored from memory", 1);
    set_store_reachable(&lab, true);
    await_checkpoint_after(&lab, Some(&recovered));
}

#[test]
fn a_job_survives_a_frozen_committer_and_resumes_on_another_number_of_ranks() {
    let lab = Lab::new();
    set_store_reachable(&lab, true);
    let mut first = up(&lab, 3);
    let before = await_checkpoint_after(&lab, None);
    freeze(before.pids()[0]);
    let recovered = lab.await_running_after(before.epoch);
    await_logged(&lab, " restored from ", 3);
    await_checkpoint_after(&lab, Some(&recovered));
    assert_eq!(lab.run(["checkpoint", "verify", "mount/store"]).code, Some(0));
    lab.run(["down"]);
    first.await_exit();

    let second = up(&lab, 2);
    second.await_text("running");
    let resumed = lab.await_running_after(0);
    assert_eq!(resumed.ranks.len(), 2);
    await_logged(&lab, "restored from the store", 2);
    await_checkpoint_after(&lab, Some(&resumed));
}
