//! Faults of the machine under a rank, on a stand-in NVML and a stand-in `/proc/meminfo`.

use std::fs;

use ringkeeper_integration::process::{freeze, is_alive, thaw};
use ringkeeper_integration::{Lab, wait_for};
use serde_json::json;

use crate::diagnosis::nvml::Nvml;
use crate::shell_job;

#[test]
fn a_fatal_xid_moves_the_rank_and_a_harmless_one_does_nothing() {
    let lab = Lab::new();
    let nvml = Nvml::new(&lab, json!({"gpus": [{}, {}]}));
    lab.write("supervisor.toml", shell_job(1, "exec sleep 600") + "gpus_per_rank = 1");
    let mut command = lab.command(["up", "--local-nodes", "2"]);
    command.envs(nvml.env()).env_remove("CUDA_VISIBLE_DEVICES");
    let _up = lab.spawn(command);
    let pid = lab.await_running_after(0).pids()[0];
    let log = || fs::read_to_string(lab.home().join("logs/node-n0.log")).unwrap();

    nvml.set(json!({"gpus": [{"xids": [43]}, {}]}));
    wait_for("the node to hear of it", || log().contains("Xid 43").then_some(()));
    assert!(lab.faults().is_empty());

    nvml.set(json!({"gpus": [{"xids": [43, 79]}, {}]}));
    assert_eq!(lab.await_running_after(1).ranks[0].node, "n1");
    assert_eq!(lab.faults()[0].blame(), ("gpu-fault", vec![(0, pid)]));
    assert!(lab.faults()[0].evidence[0].contains("Xid 79"));
    assert_eq!(lab.status().nodes[0].state, "quarantined");
}

#[test]
fn a_launch_waits_until_the_rank_before_has_given_back_its_gpu_memory() {
    let lab = Lab::new();
    let nvml = Nvml::new(&lab, json!({"gpus": [{}]}));
    lab.write("supervisor.toml", shell_job(1, "exec sleep 600"));
    let mut command = lab.command(["up"]);
    command.envs(nvml.env());
    let _up = lab.spawn(command);
    let pid = lab.await_running_after(0).pids()[0];

    // The Xid is known to the node only by the pid, as the job reserves no GPU.
    nvml.set(json!({"gpus": [{"pids": [pid]}]}));
    let log = || fs::read_to_string(lab.home().join("logs/node-n0.log")).unwrap();
    wait_for("the node to see it there", || {
        log().contains(&format!("pid {pid} uses")).then_some(())
    });
    nvml.set(json!({"gpus": [{"pids": [pid], "xids": [119]}]}));
    let holdup = format!("node n0 waits for the memory of pid {pid} on GPU 0 to be freed");
    let job = lab.await_job("the warning", |job| job.warnings.contains(&holdup));
    assert_eq!(job.ranks[0].pid, None);

    nvml.set(json!({"gpus": [{"xids": [119]}]}));
    lab.await_running_after(1);
}

#[test]
fn under_its_floor_a_job_is_ended_even_with_no_controller_at_work() {
    let lab = Lab::new();
    fs::create_dir_all(lab.path("root/proc")).unwrap();
    let set = |gib: u64| {
        let next = lab.write("next", format!("MemTotal: 9 kB\nMemAvailable:   {} kB\n", gib << 20));
        fs::rename(next, lab.path("root/proc/meminfo")).unwrap();
    };
    set(3);
    lab.write("supervisor.toml", shell_job(1, "exec sleep 600") + "memory.floor = '2GiB'");
    let mut command = lab.command(["up"]);
    command.env("RINGKEEPER_SYSROOT", lab.path("root"));
    let _up = lab.spawn(command);
    let pid = lab.await_running_after(0).pids()[0];
    assert_eq!(fs::read_to_string(format!("/proc/{pid}/oom_score_adj")).unwrap(), "500\n");

    let controller = lab.status().controller.unwrap().pid;
    freeze(controller);
    set(1);
    wait_for("the rank to be ended", || (!is_alive(pid)).then_some(()));
    set(3);
    thaw(controller);
    lab.await_running_after(1);
    assert_eq!(lab.faults()[0].blame(), ("memory-pressure", vec![(0, pid)]));
    assert!(lab.faults()[0].evidence[0].contains("1024 MiB available"));
}
