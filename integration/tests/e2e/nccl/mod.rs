//! Jobs on NCCL: on the stand-ins, and on NVIDIA's library where that needs no GPU.

mod llm;
mod loading;
mod mixed_rings;
mod plugin;
mod ras;
mod real_loader;
mod real_ras;
mod sdk;
mod selftest;

use std::fs;
use std::os::unix::fs::symlink;
use std::path::PathBuf;

use ringkeeper_integration::json::{Incident, Job};
use ringkeeper_integration::{Lab, program};

const STRESS: &str = "exec ringkeeper-stress --device cuda --faults .";
const SHORT_TIMEOUTS: &str = "[timeouts]\nsilent = '2s'\ncollective = '3s'\n";

/// Three ranks of a shell script. It ends in the `[env]` table, so that more may be added.
fn stand_in_job(lab: &Lab, script: &str) -> String {
    crate::shell_job(3, script) + &stand_in_variables(lab)
}

fn stand_in_variables(lab: &Lab) -> String {
    format!("[env]\nLD_LIBRARY_PATH = '{}'\n", stand_ins(lab).display())
}

/// A folder with the stand-ins under the real libraries' names.
pub fn stand_ins(lab: &Lab) -> PathBuf {
    let folder = lab.path("lib");
    if fs::create_dir(&folder).is_ok() {
        for (name, stand_in) in
            [("libcuda.so", "cuda"), ("libcuda.so.1", "cuda"), ("libnccl.so.2", "nccl")]
        {
            symlink(program(&format!("libstand_in_{stand_in}.so")), folder.join(name)).unwrap();
        }
    }
    folder
}

/// Waits until the ring has taken steps in an epoch after `epoch`.
fn await_stepping_after(lab: &Lab, epoch: u64) -> Job {
    let step = |job: &Job| job.ranks.iter().map(|rank| rank.step).min().flatten();
    let from = step(&lab.await_running_after(epoch));
    lab.await_job("more steps", |job| job.state == "running" && step(job) > from)
}

fn has_evidence(incident: &Incident, words: &str) -> bool {
    incident.evidence.iter().any(|line| line.contains(words))
}
