//! The checks, in the order in which they start.

use std::time::Duration;

use self::Need::*;
use crate::checks::Procedure::{self, *};
use crate::checks::Watcher::{Hook, Plugin};
use crate::node::{EXAMPLE_SERVER, STRESS_WORKER};
use crate::rank::Scenario;

/// The check that starts the nodes' tasks and asks what they have. It runs before all others.
pub const MACHINE: &str = "machine";

pub struct Check {
    pub name: &'static str,
    pub deadline: Duration,
    pub needs: &'static [Need],
    pub procedure: Procedure,
}

/// What a check needs beyond a GPU. Without it the check is skipped.
#[derive(Clone, Copy)]
pub enum Need {
    /// NCCL of at least this version.
    Nccl([u32; 3]),
    Nvml,
    Torch,
    PythonSdk,
    Program(&'static str),
    /// No machine forbids drills.
    Faults,
    /// This check has passed, if it was selected.
    After(&'static str),
}

/// Checks that all start after those of the stage before have ended.
pub struct Stage {
    /// How many of them run at a time.
    pub concurrency: usize,
    pub checks: &'static [Check],
}

const ANY_NCCL: Need = Nccl([2, 14, 0]);
/// The first NCCL that reports its kernels to the plugin.
const COUNTED_NCCL: Need = Nccl([2, 26, 0]);
/// The first NCCL whose RAS the supervisor asks.
const ASKED_NCCL: Need = Nccl([2, 28, 7]);
const RING: Need = After("all-reduce");

const HANG: &[Need] = &[COUNTED_NCCL, RING, Faults];
const TORCH_FAULT: &[Need] = &[Torch, After("torch"), Faults];
const SDK_FAULT: &[Need] = &[Torch, PythonSdk, After("torch"), Faults];

const fn check(name: &'static str, seconds: u64, needs: &'static [Need], it: Procedure) -> Check {
    Check { name, deadline: Duration::from_secs(seconds), needs, procedure: it }
}

#[rustfmt::skip]
pub const STAGES: &[Stage] = &[
    Stage { concurrency: 2, checks: &[
        check("all-reduce", 45, &[ANY_NCCL], FirstAllReduce),
        check("torch", 90, &[Torch], FirstTorch),
        check("doctor", 30, &[], Doctor),
    ] },
    Stage { concurrency: 2, checks: &[
        check("events", 60, &[COUNTED_NCCL, RING], Events),
        check("stuck-host", 40, HANG, Hang(Scenario::StuckHost)),
        check("stuck-gpu", 40, HANG, Hang(Scenario::StuckGpu)),
        check("graph-hang", 40, HANG, Hang(Scenario::GraphHang)),
        check("broadcast-hang", 40, HANG, Hang(Scenario::BroadcastHang)),
        check("pipeline-hang", 40, HANG, Hang(Scenario::PipelineHang)),
        check("parked", 45, HANG, Parked),
        check("ras", 45, &[ASKED_NCCL, RING, Faults], Ras),
        check("ras-churn", 45, &[ASKED_NCCL, RING], Completes(Scenario::RasChurn)),
        check("tuner", 30, &[Nccl([2, 24, 0]), RING], Tuner),
        check("sdk-collectives", 45, &[ANY_NCCL, RING, Program(STRESS_WORKER)], Sums(&[1, 1001])),
        check("sdk-large", 45, &[ANY_NCCL, RING, Program(STRESS_WORKER)], Sums(&[1 << 20])),
        check("kernel", 30, &[Program(EXAMPLE_SERVER)], Kernel),
    ] },
    Stage { concurrency: 1, checks: &[
        check("sdk-recovery", 90, &[ANY_NCCL, RING, Program(STRESS_WORKER), Faults], Drill),
        check("power", 30, &[ANY_NCCL, RING, Nvml], Completes(Scenario::Power)),
        check("overhead", 45, &[COUNTED_NCCL, RING], Overhead),
        check("xid", 30, &[Nvml, Faults], Completes(Scenario::Xid)),
    ] },
    Stage { concurrency: 2, checks: &[
        check("torch-parked", 75, TORCH_FAULT, TorchParked),
        check("torch-stuck-host", 45, TORCH_FAULT, TorchHang(Scenario::StuckHost, Plugin)),
        check("torch-stuck-gpu", 45, TORCH_FAULT, TorchHang(Scenario::StuckGpu, Plugin)),
        check("torch-graph-hang", 45, TORCH_FAULT, TorchHang(Scenario::GraphHang, Plugin)),
        check("torch-pipeline-hang", 45, TORCH_FAULT, TorchHang(Scenario::PipelineHang, Plugin)),
        check("hook-stuck-host", 45, TORCH_FAULT, TorchHang(Scenario::StuckHost, Hook)),
        check("hook-stuck-gpu", 45, TORCH_FAULT, TorchHang(Scenario::StuckGpu, Hook)),
        check("hook-graph-hang", 45, TORCH_FAULT, TorchHang(Scenario::GraphHang, Hook)),
        check("hook-pipeline-hang", 45, TORCH_FAULT, TorchHang(Scenario::PipelineHang, Hook)),
        check("python-kill-in-step", 60, SDK_FAULT, InPlace("kill-in-step")),
        check("python-kill-with-subgroup", 60, SDK_FAULT, InPlace("kill-with-subgroup")),
        check("python-kill-with-graph", 75, SDK_FAULT, Recovers("kill-with-graph")),
        check("python-kill-in-init", 75, SDK_FAULT, Recovers("kill-in-init")),
    ] },
];

/// The names of all checks, in their order.
pub fn check_names() -> impl Iterator<Item = &'static str> {
    let staged = STAGES.iter().flat_map(|stage| stage.checks).map(|check| check.name);
    [MACHINE].into_iter().chain(staged)
}

#[test]
fn a_check_comes_in_a_later_stage_than_those_that_it_needs() {
    let mut earlier = Vec::new();
    for Stage { checks, .. } in STAGES {
        for need in checks.iter().flat_map(|check| check.needs) {
            assert!(!matches!(need, After(name) if !earlier.contains(name)));
        }
        earlier.extend(checks.iter().map(|check| check.name));
    }
}
