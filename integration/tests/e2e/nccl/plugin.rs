//! A C program that knows nothing of us, seen through the plugin and RAS.

use std::fs;
use std::process::Command;

use ringkeeper_integration::json::{Incident, Job};
use ringkeeper_integration::process::freeze;
use ringkeeper_integration::{Lab, Up, repository, wait_for};

use super::{Gpus, SHORT_TIMEOUTS, has_evidence, stand_ins};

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

/// `more` goes on from the job's `[env]` table.
fn start(gpus: Gpus, more: &str) -> (Up, Lab, Job) {
    let lab = Lab::new();
    compile(&lab);
    let up = lab.up(&format!("{}{more}\n{SHORT_TIMEOUTS}", gpus.job(&lab, "exec ./program")));
    await_summing(&lab, 1);
    let job = lab.await_running_after(0);
    (up, lab, job)
}

fn await_summing(lab: &Lab, rings: usize) {
    let have_summed = || lab.logs().matches("is summing").count() >= 3 * rings;
    wait_for("all ranks to sum", || have_summed().then_some(()));
}

fn await_ras(lab: &Lab) -> Incident {
    let has_ras = |it: &Incident| it.evidence.iter().any(|line| line.starts_with("RAS"));
    wait_for("an incident with RAS's report", || lab.faults().into_iter().find(has_ras))
}

fn is_loaded(job: &Job) -> bool {
    let maps = fs::read_to_string(format!("/proc/{}/maps", job.pids()[0])).unwrap();
    maps.contains("libringkeeper_nccl_plugin.so")
}

fn names_the_stuck_rank(gpus: Gpus, more: &str) -> (Up, Lab) {
    let (up, lab, job) = start(gpus, more);
    assert!(is_loaded(&job));
    lab.write("stuck-1", "");
    await_summing(&lab, 2);

    let [incident] = &lab.faults()[..] else { panic!("{:?}", lab.faults()) };
    assert_eq!(incident.blame(), ("rank-stuck", vec![(1, job.pids()[1])]));
    assert!(has_evidence(incident, "all-reduce of 256 f32"), "{incident:?}");
    (up, lab)
}

pub fn plugin_and_ras_name_the_stuck_rank(gpus: Gpus) {
    let (_up, lab) = names_the_stuck_rank(gpus, "");
    let incident = await_ras(&lab);
    let names_it = |line: &String| line.starts_with("RAS") && line.contains("rank 1");
    assert!(incident.evidence.iter().any(names_it), "{incident:?}");
}

#[test]
fn the_plugin_names_the_stuck_rank_and_ras_agrees() {
    plugin_and_ras_name_the_stuck_rank(Gpus::StandIns);
}

#[test]
fn the_plugin_speaks_the_interfaces_of_older_nccls() {
    for version in [22606, 22707, 22809] {
        names_the_stuck_rank(Gpus::StandIns, &format!("STAND_IN_NCCL_VERSION = '{version}'"));
    }
    for version in [22304, 22501] {
        let (_up, lab, _) = start(Gpus::StandIns, &format!("STAND_IN_NCCL_VERSION = '{version}'"));
        assert!(lab.logs().contains("that takes NCCL 2.26 or newer"));
    }
}

#[test]
fn a_frozen_rank_is_named_and_all_restart() {
    let (_up, lab, job) = start(Gpus::StandIns, "");
    freeze(job.pids()[2]);
    await_summing(&lab, 2);
    let [incident] = &lab.faults()[..] else { panic!("{:?}", lab.faults()) };
    assert_eq!(incident.blame(), ("rank-frozen", vec![(2, job.pids()[2])]));
}

#[test]
fn the_plugin_can_be_switched_off_and_yields_to_the_users_own() {
    for setting in ["[nccl]\nplugin = false", "NCCL_PROFILER_PLUGIN = 'libtheirs.so'"] {
        let (_up, _lab, job) = start(Gpus::StandIns, setting);
        assert!(!is_loaded(&job), "{setting}");
    }
}
