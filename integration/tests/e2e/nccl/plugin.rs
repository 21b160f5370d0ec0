//! A C program that knows nothing of us, seen through the plugin.

use std::fs;
use std::process::Command;

use ringkeeper_integration::json::{Incident, Job};
use ringkeeper_integration::process::freeze;
use ringkeeper_integration::{Lab, Up, repository, wait_for};

use super::{SHORT_TIMEOUTS, has_evidence, stand_in_variables, stand_ins};

const ALL_REDUCE: &str = "all-reduce of 256 f32";

/// Compiles it against NVIDIA's own headers, which holds the stand-ins to the real interfaces.
fn compile(lab: &Lab) {
    let find = ["-c", "import nvidia.nccl; print(nvidia.nccl.__path__[0], end='')"];
    let wheel = Command::new("python3").args(find).output().unwrap().stdout;
    let wheel = String::from_utf8(wheel).unwrap();
    // nccl.h wants the runtime's headers for two types, and they want the compiler's.
    lab.write("cuda_runtime.h", "typedef CUstream cudaStream_t; typedef CUevent cudaEvent_t;");
    lab.write("cuda_fp16.h", "");
    let mut cc = Command::new("cc");
    cc.current_dir(lab.path("")).arg(repository("integration/tests/e2e/nccl/program.c"));
    cc.args([
        "-o",
        "program",
        "-I.",
        &format!("-I{wheel}/include"),
        &format!("-I{wheel}/../cu13/include"),
    ]);
    cc.arg("-L").arg(stand_ins(lab)).args(["-l:libcuda.so.1", "-l:libnccl.so.2"]);
    let built = cc.arg(format!("-Wl,-rpath,{wheel}/lib,--enable-new-dtags")).output().unwrap();
    assert!(built.status.success(), "{}", String::from_utf8_lossy(&built.stderr));
}

/// Starts three ranks. `more` goes on from the job's `[env]` table.
pub(super) fn start(more: &str) -> (Up, Lab, Job) {
    start_ranks(3, more)
}

fn start_ranks(ranks: u32, more: &str) -> (Up, Lab, Job) {
    let lab = Lab::new();
    compile(&lab);
    let job = crate::shell_job(ranks, "exec ./program") + &stand_in_variables(&lab);
    let up = lab.up(&format!("{job}{more}"));
    await_summing(&lab, ranks);
    let job = lab.await_running_after(0);
    (up, lab, job)
}

fn await_summing(lab: &Lab, times: u32) {
    let have_summed = || lab.logs().matches("is summing").count() >= times as usize;
    wait_for("all ranks to sum", || have_summed().then_some(()));
}

fn is_loaded(job: &Job) -> bool {
    let maps = fs::read_to_string(format!("/proc/{}/maps", job.pids()[0])).unwrap();
    maps.contains("libringkeeper_nccl_plugin.so")
}

/// Runs a story of the program on a version of NCCL, writes the file `fault`, and returns the first
/// incident with the job as it was.
fn incident_of(story: &str, version: u32, nodes: Nodes, fault: &str) -> (Incident, Job) {
    let host = match nodes {
        Nodes::One => "node",
        Nodes::OnePerRank => "node-{rank}",
    };
    let more = format!(
        "STORY = '{story}'\nNCCL_HOSTID = '{host}'\nSTAND_IN_NCCL_VERSION = '{version}'\n\
         STAND_IN_NCCL_CUT = 'cut'\n{SHORT_TIMEOUTS}"
    );
    let ranks = if story == "pipeline" { 4 } else { 3 };
    let (_up, lab, job) = start_ranks(ranks, &more);
    lab.write(fault, "");
    let first = || lab.faults().into_iter().min_by_key(|incident| incident.id);
    (wait_for("a verdict", first), job)
}

/// Where NCCL believes the ranks to be, which decides whether it reports transfers.
enum Nodes {
    One,
    OnePerRank,
}

#[track_caller]
fn assert_rank_1_is_stuck((incident, job): (Incident, Job), evidence: &str) {
    assert_eq!(incident.blame(), ("rank-stuck", vec![(1, job.pids()[1])]), "{incident:?}");
    assert!(has_evidence(&incident, evidence), "{incident:?}");
}

#[test]
fn the_plugin_names_the_stuck_rank_and_all_restart() {
    let (_up, lab, job) = start(SHORT_TIMEOUTS);
    assert!(is_loaded(&job));
    lab.write("stuck-1", "");
    await_summing(&lab, 6);
    let [incident] = &lab.faults()[..] else { panic!("{:?}", lab.faults()) };
    assert_rank_1_is_stuck((incident.clone(), job), ALL_REDUCE);
}

#[test]
fn the_stuck_rank_is_named_under_graph_replay() {
    assert_rank_1_is_stuck(incident_of("replay", 22707, Nodes::OnePerRank, "stuck-1"), ALL_REDUCE);
}

#[test]
fn the_stuck_rank_is_named_once_graphs_and_eager_calls_have_mixed() {
    assert_rank_1_is_stuck(incident_of("mixed", 22809, Nodes::One, "stuck-1"), ALL_REDUCE);
}

#[test]
fn the_stuck_rank_is_named_after_an_all_to_all() {
    assert_rank_1_is_stuck(incident_of("all-to-all", 22606, Nodes::One, "stuck-1"), ALL_REDUCE);
}

#[test]
fn the_root_of_a_broadcast_is_named() {
    let incident = incident_of("broadcast", 23102, Nodes::One, "stuck-1");
    assert_rank_1_is_stuck(incident, "broadcast of 256 f32 from rank 1");
}

#[test]
fn a_rank_that_waits_in_a_receive_is_not_blamed() {
    // Rank 1 computes at first, so that rank 3's time would be up before its own.
    let incident = incident_of("pipeline", 22907, Nodes::OnePerRank, "busy-then-stuck-1");
    assert_rank_1_is_stuck(incident, "waiting for");
}

#[test]
fn the_stuck_stage_of_a_pure_pipeline_is_named() {
    assert_rank_1_is_stuck(incident_of("chain", 22606, Nodes::OnePerRank, "stuck-1"), "in receive");
}

#[test]
fn a_stuck_gpu_is_named_while_its_host_spins() {
    let incident = incident_of("", 23203, Nodes::OnePerRank, "gpu-stuck-1");
    assert_rank_1_is_stuck(incident, "its GPU has not reached");
}

#[test]
fn nobody_is_blamed_when_all_ranks_wait_for_the_network() {
    let (incident, _) = incident_of("mixed", 23007, Nodes::OnePerRank, "cut");
    assert_eq!(incident.blame(), ("job-stalled", vec![]), "{incident:?}");
    assert!(has_evidence(&incident, "rank 2 waits in collective"), "{incident:?}");
}

#[test]
fn an_nccl_that_reports_no_kernels_is_warned_of() {
    for version in [22304, 22501] {
        let (_up, lab, _) = start(&format!("STAND_IN_NCCL_VERSION = '{version}'"));
        assert!(lab.logs().contains("that takes NCCL 2.26 or newer"));
    }
}

#[test]
fn a_frozen_rank_is_named_and_all_restart() {
    let (_up, lab, job) = start(SHORT_TIMEOUTS);
    freeze(job.pids()[2]);
    await_summing(&lab, 6);
    let [incident] = &lab.faults()[..] else { panic!("{:?}", lab.faults()) };
    assert_eq!(incident.blame(), ("rank-frozen", vec![(2, job.pids()[2])]));
}

#[test]
fn the_plugin_can_be_switched_off_and_yields_to_the_users_own() {
    for setting in ["[nccl]\nplugin = false", "NCCL_PROFILER_PLUGIN = 'libtheirs.so'"] {
        let (_up, _lab, job) = start(setting);
        assert!(!is_loaded(&job), "{setting}");
    }
}
