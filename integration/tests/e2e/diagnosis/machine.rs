//! `doctor` on one machine.

use std::fs;
use std::os::unix::fs::symlink;

use ringkeeper_integration::docker::Image;
use ringkeeper_integration::{Lab, program};
use serde_json::json;

use super::nvml::Nvml;
use super::report::Report;

#[test]
fn a_machine_with_no_gpu_and_no_nccl_passes_and_nothing_is_started() {
    let lab = Lab::new();
    let mut doctor = lab.command(["doctor"]);
    let report = Report::of(doctor.env("RINGKEEPER_SYSROOT", lab.path("empty")));
    report.expect("rdma", "n0 skipped");
    report.expect("single-point-of-failure", "all warning");
    assert!(!lab.home().exists() && lab.processes().is_empty());
}

#[test]
fn nccl_is_looked_for_where_the_job_s_ranks_would_look() {
    let lab = Lab::new();
    fs::create_dir(lab.path("lib")).unwrap();
    lab.write("job.toml", "command = ['true']\nenv.LD_LIBRARY_PATH = 'lib'");
    let with = |library: &str| {
        let _ = fs::remove_file(lab.path("lib/libnccl.so.2"));
        symlink(program(library), lab.path("lib/libnccl.so.2")).unwrap();
        Report::of(&mut lab.command(["doctor", "job.toml"]))
    };
    let report = with("libstand_in_nccl.so");
    report.expect("nccl", "n0 ok: 2.");
    assert!(report.all("nccl-build")[0].ends_with("libstand_in_nccl.so"), "{report:#?}");
    with("libstand_in_nvml.so").expect("nccl", "n0 fault: libnccl.so.2 lacks ncclGetVersion");
}

#[test]
fn a_sick_gpu_is_a_fault_and_one_that_reports_no_memory_is_not() {
    let lab = Lab::new();
    let gpus = json!([
        {"watts": 12},
        {"name": "H100", "uncorrectable_errors": 2},
        {"name": "H100", "lost": true},
        {"name": "H100", "total_mib": 81920, "used_mib": 40960, "pids": [71, 72]},
        {"name": "H100", "needs_reset": true},
    ]);
    let nvml = Nvml::new(&lab, json!({"gpus": gpus, "cuda": 12080}));
    let doctor = |arguments: &[&str]| {
        let mut doctor = lab.command(["doctor"].iter().chain(arguments));
        Report::of(doctor.envs(nvml.env()).env_remove("CUDA_VISIBLE_DEVICES"))
    };
    let report = doctor(&[]);
    assert_eq!(
        report.all("gpu"),
        [
            "n0 ok: 0, NVIDIA GB10, 12 W",
            "n0 fault: 1, H100: 2 uncorrectable memory errors",
            "n0 fault: 2, H100: the driver cannot reach it, or asks for a reset",
            "n0 warning: 3, H100, 40.0 GiB of 80.0 GiB free; in use by pids [71, 72]",
            "n0 fault: 4, H100: the driver cannot reach it, or asks for a reset",
        ]
    );
    report.expect("driver", "n0 ok: 580.95.05, up to CUDA 12.8");
    report.expect("gpu-sharing", "n0 warning: pids [71, 72] share GPU 3");

    lab.write("job.toml", "command = ['true']\nranks_per_node = 6\ngpus_per_rank = 1");
    doctor(&["job.toml"]).expect("gpu-sharing", "n0 fault");
    nvml.set(json!({"init_error": 18}));
    doctor(&[]).expect("driver", "n0 fault");
    nvml.set(json!({"gpus": [{"hangs": true}]}));
    doctor(&["--timeout", "1s"]).expect("node", "n0 fault: its checks did not finish");
}

#[test]
fn ranks_get_the_gpus_that_nvml_lists() {
    let lab = Lab::new();
    let nvml = Nvml::new(&lab, json!({"gpus": [{}, {}]}));
    lab.write(
        "supervisor.toml",
        "command = ['sh', '-c', 'echo has $CUDA_VISIBLE_DEVICES by $CUDA_DEVICE_ORDER.']\ngpus_per_rank = 2",
    );
    let mut command = lab.command(["up"]);
    command.envs(nvml.env()).env_remove("CUDA_VISIBLE_DEVICES").env_remove("CUDA_DEVICE_ORDER");
    lab.spawn(command).await_text("has 0,1 by PCI_BUS_ID.");
}

#[test]
fn a_store_that_cannot_be_written_is_a_fault() {
    let lab = Lab::new();
    lab.write("job.toml", "command = ['true']\ncheckpoint.store = 'saved/here'");
    let doctor = || Report::of(&mut lab.command(["doctor", "job.toml"]));
    assert!(doctor().all("checkpoint-store")[0].contains(" free in "));
    assert!(!lab.path("saved").exists());
    lab.write("saved", "a file");
    doctor().expect("checkpoint-store", "n0 fault");
}

/// The folder stands in for the `/sys` of a host with RDMA, whose devices were not passed in.
#[test]
fn a_job_with_a_container_is_checked_from_inside_it() {
    let (lab, image) = (Lab::new(), Image::import(&[program("supervisor")]));
    for folder in ["infiniband/mlx5_0/ports/1", "infiniband_verbs/uverbs0"] {
        fs::create_dir_all(lab.path("host/sys/class").join(folder)).unwrap();
    }
    lab.write("host/sys/class/infiniband_verbs/uverbs0/ibdev", "mlx5_0");
    let job = format!(
        r#"command = ["absent"]
           vars.inside = "/nowhere"
           env.RINGKEEPER_SYSROOT = "{{vars.inside}}"
           nccl.require_rdma = true
           [container]
           image = "{}"
           entrypoint = "image"
           mounts = ["host:/only inside:ro"]"#,
        image.name
    );
    lab.write("job.toml", job);
    let report =
        Report::of(&mut lab.command(["doctor", "job.toml", "--var", "inside=/only inside"]));
    report.expect("rdma", "n0 fault: mlx5_0 listed, but cannot be opened (/dev/infiniband/uverbs0");
    report.expect("libibverbs", "n0 fault");
    assert_eq!(image.containers(), [""; 0]);
    assert!(lab.status().jobs.is_empty());
}
