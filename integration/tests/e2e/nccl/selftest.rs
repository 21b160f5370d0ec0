//! `supervisor selftest`, rehearsed on the stand-ins.

use std::fs;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::Path;
use std::process::Command;

use ringkeeper_integration::{Lab, Ran, program, repository, wait_for};
use serde::Deserialize;
use serde_json::{Value, json};

use super::stand_ins;

const SECRET: &str = "correct-horse-battery";

#[derive(Debug, Deserialize)]
struct Report {
    checks: Vec<Check>,
}

#[derive(Debug, Deserialize)]
struct Check {
    name: String,
    status: String,
    detail: String,
}

impl Report {
    #[track_caller]
    fn of(command: &mut Command, code: i32) -> Self {
        let ran: Ran = command.output().unwrap().into();
        assert_eq!(ran.code, Some(code), "{}", ran.stderr);
        serde_json::from_str(&ran.stdout).unwrap()
    }

    fn with_status(&self, status: &str) -> Vec<&str> {
        self.checks.iter().filter(|it| it.status == status).map(|it| &*it.name).collect()
    }

    fn detail(&self, name: &str) -> &str {
        &self.checks.iter().find(|it| it.name == name).unwrap().detail
    }
}

/// The command on a machine with one stand-in H100. Its deadlines leave room for a loaded machine.
fn selftest(lab: &Lab, flags: &str) -> Command {
    let libraries = stand_ins(lab);
    let _ = symlink(program("libstand_in_nvml.so"), libraries.join("libnvidia-ml.so.1"));
    let gpu = json!({"name": "NVIDIA H100", "watts": 120, "limit_watts": 700, "xids": [31]});
    let nvml = lab.write("nvml.json", json!({"gpus": [gpu]}).to_string());
    let mut command = lab.command(["selftest", "--json", "--time-scale", "10"]);
    command.args(flags.split_whitespace()).env("LD_LIBRARY_PATH", libraries);
    command.env("STAND_IN_NVML", nvml).env("CUDA_VISIBLE_DEVICES", "0");
    command.env("STAND_IN_NCCL_VERSION", "22809").env("RINGKEEPER_SYSROOT", lab.path("empty"));
    command
}

fn files_under(folder: &Path) -> Vec<String> {
    let read = |path: &Path| match path.is_dir() {
        true => files_under(path),
        false => vec![fs::read_to_string(path).unwrap()],
    };
    fs::read_dir(folder).unwrap().flat_map(|entry| read(&entry.unwrap().path())).collect()
}

#[test]
fn with_no_gpu_every_check_is_skipped() {
    let lab = Lab::new();
    let mut command = lab.command(["selftest", "--json", "--time-scale", "10"]);
    let report = Report::of(command.env("CUDA_VISIBLE_DEVICES", ""), 0);
    assert!(report.with_status("skipped").contains(&"graph-hang"));
    assert!(report.checks.iter().all(|it| it.status == "skipped" && it.detail == "no GPU"));
    wait_for("every process to end", || lab.processes().is_empty().then_some(()));

    lab.write("old.json", "");
    for flags in [["--only", "none"], ["--env", "NAME"], ["--report", "."]] {
        assert_eq!(lab.run(["selftest"].into_iter().chain(flags)).code, Some(2), "{flags:?}");
    }
}

#[test]
fn the_checks_that_need_no_torch_pass_and_leave_a_report_without_secrets() {
    let lab = Lab::new();
    // `sdk-large` is left out, since the stand-in takes long to add a million elements.
    let checks = "machine,all-reduce,doctor,events,stuck-host,stuck-gpu,graph-hang,broadcast-hang,\
                  pipeline-hang,parked,ras,ras-churn,tuner,sdk-collectives,kernel,sdk-recovery,\
                  power,overhead,xid";
    let flags = format!("--only {checks} --report report --env NOTE=is-{SECRET}");
    let report = Report::of(selftest(&lab, &flags).env("HF_TOKEN", SECRET), 0);
    assert_eq!(report.with_status("passed").join(","), checks, "{report:#?}");
    assert!(report.detail("machine").contains("NCCL_HOSTID"), "{report:#?}");

    let read = |name| fs::read_to_string(lab.path("report").join(name)).unwrap();
    assert!(read("events/events-0.log").contains("KernelCh"));
    assert!(read("ras/ras-frozen.json").contains("missing_ranks"));
    let everything = files_under(&lab.path("report")).concat();
    assert!(everything.contains("is-[removed]") && !everything.contains(SECRET));
    assert!(lab.incidents().is_empty());
}

#[test]
fn a_wrong_blame_fails_its_check_and_the_others_still_run() {
    let lab = Lab::new();
    let mut cc = Command::new("cc");
    cc.args(["-shared", "-fPIC", "-o"]).arg(stand_ins(&lab).join("libswap.so"));
    assert!(
        cc.arg(repository("integration/tests/e2e/nccl/swap_ranks.c")).status().unwrap().success()
    );

    let flags = "--only stuck-host,xid --env LD_PRELOAD=libswap.so";
    let report = Report::of(&mut selftest(&lab, flags), 1);
    assert_eq!(report.with_status("passed"), ["machine", "xid"], "{report:#?}");
    let wrong = "wrong blame: rank-stuck of rank 2, in place of rank-stuck of rank 1";
    assert!(report.detail("stuck-host").starts_with(wrong), "{report:#?}");
}

#[test]
fn after_a_wrong_sum_only_the_checks_of_one_rank_run() {
    let lab = Lab::new();
    let flags = "--only all-reduce,stuck-host,kernel --env STAND_IN_NCCL_LOSES_A_TERM=1";
    let report = Report::of(&mut selftest(&lab, flags), 1);
    assert!(report.detail("all-reduce").contains("an all-reduce gave 5, not 6"), "{report:#?}");
    assert_eq!(report.detail("stuck-host"), "all-reduce did not pass");
    assert_eq!(report.with_status("passed"), ["machine", "kernel"]);
}

#[test]
fn it_injects_no_forbidden_fault_and_leaves_a_running_job_alone() {
    let lab = Lab::new();
    fs::create_dir(lab.home()).unwrap();
    lab.write("home/no-drills", "");
    let report = Report::of(&mut selftest(&lab, "--only all-reduce,stuck-host,xid"), 0);
    assert_eq!(report.with_status("passed"), ["machine", "all-reduce"]);
    assert_eq!(report.detail("stuck-host"), "n0 forbids drills");

    let _up = lab.up("name = 'chat'\ncommand = ['sleep', '1000']");
    let before = lab.await_running_after(0);
    let report = Report::of(&mut selftest(&lab, "--only all-reduce"), 0);
    assert_eq!(report.detail("all-reduce"), "it would disturb the job chat");
    assert_eq!(lab.await_running_after(0).pids(), before.pids());
}

#[test]
fn on_a_cluster_the_jobs_span_the_machines_that_offer_gpus() {
    let labs = [Lab::new(), Lab::new(), Lab::new()];
    let invite = labs[0].run("invite --json --listen 127.0.0.1 --name a --gpus none".split(' '));
    let invitation: Value = serde_json::from_str(&invite.stdout).unwrap();
    let [address, token] = ["address", "token"].map(|key| invitation[key].as_str().unwrap());
    for (lab, name, host) in [(&labs[1], "b", "127.0.0.2"), (&labs[2], "c", "127.0.0.3")] {
        let flags = ["--token", token, "--name", name, "--listen", host, "--gpus", "0"];
        let joined = lab.run(["join", address].into_iter().chain(flags));
        assert_eq!(joined.code, Some(0), "{joined:?}");
    }

    let mut command = selftest(&labs[0], "--only all-reduce,pipeline-hang --env");
    command.arg(format!("LD_LIBRARY_PATH={}", stand_ins(&labs[0]).display()));
    let report = Report::of(&mut command, 0);
    assert_eq!(report.with_status("passed"), ["machine", "all-reduce", "pipeline-hang"]);
    assert_eq!(report.detail("all-reduce"), "the sums of 4 ranks are right");
    let machines: Vec<_> = report.detail("machine").lines().map(|line| &line[..2]).collect();
    assert_eq!(machines[..2], ["b:", "c:"]);
    assert!(labs[0].incidents().is_empty());
}

#[test]
fn pytorchs_checks_pass_over_gloo() {
    let lab = Lab::new();
    crate::torch::sdk::install(&lab);
    // torch would fail to load with the stand-ins in place of its own libraries.
    let python = lab.write("python", "#!/bin/sh\nunset LD_LIBRARY_PATH\nexec python3 \"$@\"\n");
    fs::set_permissions(python, fs::Permissions::from_mode(0o755)).unwrap();
    let flags = "--gloo --python ./python --only hook-stuck-host,python-kill-in-step";
    let report = Report::of(selftest(&lab, flags).env("PYTHONPATH", lab.path("site")), 0);
    assert_eq!(report.with_status("passed"), ["machine", "hook-stuck-host", "python-kill-in-step"]);
}
