//! Jobs on NCCL. The same stories run on the stand-ins and, from `scripts/gpu-checks`, on real GPUs.

mod hardware;
mod llm;
mod loading;
mod mixed_rings;
mod plugin;
mod ras;
mod real_loader;
mod real_ras;
mod sdk;

use std::fs;
use std::os::unix::fs::symlink;
use std::path::PathBuf;

use ringkeeper_integration::json::{Incident, Job};
use ringkeeper_integration::{Lab, program};

const STRESS: &str = "exec ringkeeper-stress --device cuda --faults .";
const SHORT_TIMEOUTS: &str = "[timeouts]\nsilent = '2s'\ncollective = '3s'\n";

#[derive(Clone, Copy)]
enum Gpus {
    StandIns,
    Real,
}

impl Gpus {
    /// Three ranks of a shell script. It ends in the `[env]` table, so that more may be added.
    fn job(self, lab: &Lab, script: &str) -> String {
        crate::shell_job(3, script) + &self.environment(lab)
    }

    fn environment(self, lab: &Lab) -> String {
        let setting = match self {
            Self::StandIns => format!("LD_LIBRARY_PATH = '{}'", stand_ins(lab).display()),
            // A machine with fewer than three GPUs lends one to several ranks.
            Self::Real => "NCCL_MULTI_RANK_GPU_ENABLE = '1'".into(),
        };
        format!("[env]\n{setting}\n")
    }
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
