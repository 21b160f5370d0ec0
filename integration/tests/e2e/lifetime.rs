//! What a command started ends with it, or when it is told to.

use std::fs;
use std::process::Stdio;
use std::time::Duration;

use ringkeeper_integration::process::{freeze, interrupt, kill, terminate};
use ringkeeper_integration::{Lab, wait_for, wait_within};

use crate::shell_job;

/// It ignores SIGTERM, and hides a grandchild in a session of its own.
const STUBBORN: &str = "trap '' TERM; (setsid sleep 600 &); echo $RINGKEEPER_SHARED_MEMORY > shm; echo hidden; exec sleep 600";

fn await_nothing_left(lab: &Lab) {
    wait_within(Duration::from_secs(3), "every process to end", || {
        lab.processes().is_empty().then_some(())
    });
}

#[test]
fn nothing_outlives_a_killed_up() {
    let lab = Lab::new();
    let up = lab.up(&(shell_job(3, STUBBORN) + "serve.listen = '127.0.0.1:0'"));
    wait_for("three grandchildren", || {
        (up.terminal().matches("hidden").count() == 3).then_some(())
    });
    let job = lab.await_job("the gateway", |job| job.url.is_some());
    let shared_memory = fs::read_to_string(lab.path("shm")).unwrap();
    assert!(fs::exists(shared_memory.trim()).unwrap());
    freeze(job.pids()[2]);
    kill(up.pid());

    await_nothing_left(&lab);
    assert!(!fs::exists(shared_memory.trim()).unwrap());
    assert_eq!(lab.status().jobs[0].state, "stopped");
    assert!(lab.faults().is_empty());
}

#[test]
fn nothing_outlives_an_up_that_is_killed_with_its_daemons() {
    let lab = Lab::new();
    let up = lab.up(&shell_job(1, STUBBORN));
    up.await_text("hidden");
    let status = lab.status();
    let pids = [up.pid(), status.controller.unwrap().pid, status.nodes[0].pid];
    pids.into_iter().for_each(freeze);
    pids.into_iter().for_each(kill);
    await_nothing_left(&lab);

    // The next job finds the last one over, and its name free.
    assert_eq!(lab.up(&shell_job(1, "true")).await_exit(), Some(0));
}

#[test]
fn an_interrupt_lets_ranks_save_and_leaves_nothing() {
    for signal in [interrupt, terminate] {
        let lab = Lab::new();
        let saver = "(trap 'sleep 0.3; echo saved; exit' TERM; echo ready; while :; do sleep 0.05; done); true";
        let mut up = lab.up(&shell_job(1, saver));
        up.await_text("ready");
        signal(up.pid());

        assert_eq!(up.await_exit(), Some(0));
        assert!(up.terminal().contains("[rank 0] saved"), "{}", up.terminal());
        assert_eq!(lab.processes(), [0; 0]);
        assert_eq!(lab.status().jobs[0].state, "stopped");
    }
}

#[test]
fn an_interrupt_ends_an_up_whose_output_nobody_reads() {
    let lab = Lab::new();
    lab.write("supervisor.toml", shell_job(1, "seq 50000; exec sleep 600"));
    let mut up = lab.command(["up"]).stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap();
    wait_for("more than a pipe holds", || lab.logs().contains("50000").then_some(()));
    interrupt(up.id());
    wait_for("it to exit", || up.try_wait().unwrap());
    assert!(up.wait().unwrap().success());
}

#[test]
fn a_detached_job_runs_until_it_is_taken_down() {
    let lab = Lab::new();
    lab.write("a.toml", shell_job(1, STUBBORN) + "timeouts.stop = '200ms'");
    lab.write("b.toml", "name = \"b <&>\\n/..\"\ncommand = ['sleep', '600']");
    for file in ["a.toml", "b.toml", "a.toml"] {
        assert_eq!(lab.run(["up", "--detach", file]).code, Some(0));
    }
    let states = || lab.status().jobs.into_iter().map(|job| job.state).collect::<Vec<_>>();
    wait_for("two jobs, and no third", || (states() == ["running", "running"]).then_some(()));
    assert!(lab.run(["status"]).stdout.contains("b <&>\\n/.. (run 2, epoch 1) running"));

    lab.write("other.toml", "name = 'a'\ncommand = ['true']");
    let clash = lab.run(["up", "other.toml"]);
    assert!(clash.code == Some(2) && clash.stderr.contains("supervisor down"), "{clash:?}");
    assert_eq!(lab.run(["down", "nobody"]).code, Some(2));

    assert_eq!(lab.run(["down", "a"]).code, Some(0));
    assert_eq!(states(), ["stopped", "running"]);
    assert_eq!(lab.run(["down"]).code, Some(0));
    await_nothing_left(&lab);
    assert!(lab.run(["logs", "a", "--rank", "0"]).stdout.contains("[rank 0] hidden"));
}

#[test]
fn a_job_outlives_the_up_that_started_its_controller() {
    let lab = Lab::new();
    let first = lab.up("name = 'first'\ncommand = ['sleep', '600']");
    lab.await_running_after(0);
    let _second = lab.up("name = 'second'\ncommand = ['sleep', '600']");
    let before = lab.await_job("the second", |job| job.name == "second" && job.state == "running");
    kill(first.pid());
    wait_for("the first to stop", || (lab.status().jobs[0].state == "stopped").then_some(()));
    assert_eq!(lab.await_running_after(0).pids(), before.pids());
}
