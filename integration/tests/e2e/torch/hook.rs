//! What the hook sees of NCCL's backends and of pipelines, on real torch.

use std::os::unix::fs::symlink;
use std::process::Command;

use ringkeeper_integration::{Lab, repository};

use super::{await_fault, finish, run, script};

#[test]
fn each_backend_is_read_and_only_a_message_counts_as_one() {
    let lab = Lab::new();
    // Link only the package, since its folder also holds the file that starts the hook.
    symlink(repository("worker/python/hook/ringkeeper_hook"), lab.path("ringkeeper_hook")).unwrap();
    let mut python = Command::new("python3");
    python.arg("-B").arg(script("recording.py")).env("PYTHONPATH", lab.path(""));
    let ran = finish(python.env("GLOO_SOCKET_IFNAME", "lo"));
    assert_eq!(ran.code, Some(0), "{}", ran.stderr);
}

#[test]
fn a_pipeline_names_the_stuck_rank_and_not_those_that_wait_for_its_messages() {
    let lab = Lab::new();
    let mut command = run(&lab, "--nproc-per-node 3 --max-restarts 2 --collective-timeout 4s");
    command.arg("--silent-timeout=30s").arg(script("pipeline.py")).env("GLOO_SOCKET_IFNAME", "lo");
    let mut up = lab.spawn(command);

    for (known, stack) in ["time.sleep(3600)", r#"wait(["never"])"#].into_iter().enumerate() {
        let incident = await_fault(&lab, known, &[stack, "waits for a message"]);
        let (kind, culprits) = incident.blame();
        let ranks: Vec<_> = culprits.into_iter().map(|(rank, _)| rank).collect();
        assert_eq!((kind, ranks), ("rank-stuck", vec![1]), "{incident:?}");
    }
    assert_eq!(up.await_exit(), Some(0));
    assert_eq!(lab.faults().len(), 2);
}
