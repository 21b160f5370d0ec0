//! Several nodes on one machine, and what an operator can do with them.

use std::thread::sleep;
use std::time::Duration;

use ringkeeper_integration::json::Job;
use ringkeeper_integration::process::{freeze, thaw};
use ringkeeper_integration::{Lab, wait_for};

use crate::shell_job;

fn up_on_nodes(lab: &Lab, nodes: u32, job: &str) -> Job {
    lab.write("supervisor.toml", job);
    let mut up = lab.command(["up", "--detach", "--local-nodes", &nodes.to_string()]);
    assert!(up.env("CUDA_VISIBLE_DEVICES", "0,1,2,3").output().unwrap().status.success());
    lab.await_job("it to run or wait", |job| job.state != "starting")
}

fn nodes(job: &Job) -> Vec<&str> {
    job.ranks.iter().map(|rank| rank.node.as_str()).collect()
}

#[test]
fn jobs_never_share_a_gpu_and_one_that_must_wait_says_why() {
    let lab = Lab::new();
    let job = |name: &str, nodes| {
        shell_job(1, "echo gpus=$CUDA_VISIBLE_DEVICES; exec sleep 600")
            + &format!("name = '{name}'\nnodes = {nodes}\ngpus_per_rank = 1")
    };
    up_on_nodes(&lab, 2, &job("a", 2));
    up_on_nodes(&lab, 2, &job("b", 1));
    let waiting = up_on_nodes(&lab, 2, &job("c", 2));
    assert_eq!(waiting.reason.unwrap(), "it needs 2 nodes, but n0 has 0 of the 1 GPUs needed free");
    assert!(waiting.ranks.is_empty());

    lab.run(["down", "b"]);
    lab.await_running_after(0);
    let mut gpus = wait_for("four ranks to speak", || {
        let logs = lab.run(["logs", "a"]).stdout + &lab.run(["logs", "c"]).stdout;
        let gpus: Vec<_> =
            logs.lines().filter_map(|line| Some(line.split_once("gpus=")?.1.to_owned())).collect();
        (gpus.len() == 4).then_some(gpus)
    });
    gpus.sort();
    assert_eq!(gpus, ["0", "1", "2", "3"]);
}

#[test]
fn a_drain_moves_only_the_ranks_on_that_node_and_is_no_incident() {
    let lab = Lab::new();
    up_on_nodes(&lab, 3, "command = ['test-rank']\nnodes = 2");
    let before =
        lab.await_job("steps", |job| job.state == "running" && job.ranks[0].step.is_some());
    assert_eq!(lab.run(["drain", "n1"]).code, Some(0));
    let after = lab.await_running_after(1);
    assert_eq!((nodes(&after), after.pids()[0]), (vec!["n0", "n2"], before.pids()[0]));

    let refused = lab.run(["drain", "n2", "--timeout", "300ms"]);
    assert!(
        refused.code == Some(1) && refused.stderr.contains("nowhere else to go"),
        "{refused:?}"
    );
    assert_eq!(lab.run(["drain", "--undo", "n1"]).code, Some(0));
    assert_eq!(nodes(&lab.await_running_after(2)), ["n0", "n1"]);
    assert_eq!(lab.run(["drain", "n9"]).code, Some(2));
    assert!(lab.faults().is_empty());
}

#[test]
fn an_unmodified_job_gets_to_save_before_it_is_moved() {
    let lab = Lab::new();
    let saver = "trap 'echo saved; exit' TERM; echo ready; while :; do sleep 0.05; done";
    up_on_nodes(&lab, 2, &shell_job(1, saver));
    wait_for("its trap", || lab.logs().contains("ready").then_some(()));
    assert_eq!(lab.run(["drain", "n0"]).code, Some(0));
    assert_eq!(nodes(&lab.await_running_after(1)), ["n1"]);
    wait_for("its last words", || lab.logs().contains("saved").then_some(()));
}

#[test]
fn a_held_job_may_be_stopped_in_a_debugger() {
    let lab = Lab::new();
    let _up = lab.up("command = ['sleep', '600']\ntimeouts.silent = '1s'");
    let pid = lab.await_running_after(0).pids()[0];
    assert_eq!(lab.run(["hold", "--for", "1h"]).code, Some(0));
    assert!(lab.run(["status"]).stdout.contains("held: no verdicts for another"));
    freeze(pid);
    // The wait is the fault.
    sleep(Duration::from_secs(2));
    thaw(pid);
    assert!(lab.incidents().is_empty());

    freeze(pid);
    assert_eq!(lab.run(["hold", "--release"]).code, Some(0));
    lab.await_running_after(1);
    assert_eq!(lab.faults()[0].blame(), ("rank-frozen", vec![(0, pid)]));
}
