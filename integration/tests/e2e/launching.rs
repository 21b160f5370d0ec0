//! Roles, hooks, what a node fills in, and replacements that are kept ready.

use std::fs;

use ringkeeper_integration::process::{interrupt, is_alive, kill};
use ringkeeper_integration::{Lab, wait_for};

use crate::shell_job;

#[test]
fn a_role_finds_the_one_before_listening_at_every_launch() {
    let lab = Lab::new();
    let listen = "import socket, sys, time; time.sleep(1); s = socket.create_server(('127.0.0.1', int(sys.argv[1]))); time.sleep(600)";
    let call = "import socket, sys, time; [socket.create_connection(it.split(':')) for it in sys.argv[1].split(',')]; print('reached', sys.argv[2]); time.sleep(600)";
    let job = format!(
        "nodes = 3
        before_launch = ['sh', '-c', 'echo {{node_rank}} >> hooks']
        [[role]]
        name = 'worker'
        on = 'workers'
        ready = 'port'
        command = ['python3', '-c', {listen:?}, '{{port}}']
        [[role]]
        name = 'server'
        on = 'head'
        command = ['python3', '-c', {call:?}, '{{endpoints.worker}}', 'after {{restarts}}']"
    );
    lab.write("supervisor.toml", job);
    let up = lab.spawn(lab.command(["up", "--local-nodes", "3"]));
    up.await_text("reached after 0");
    let worker = lab.await_running_after(0).pids()[2];
    kill(worker);
    up.await_text("reached after 1");

    assert_eq!(
        Vec::from_iter(lab.faults().iter().map(|it| it.blame())),
        [("rank-exited", vec![(2, worker)])]
    );
    let mut hooks: Vec<_> = fs::read(lab.path("hooks")).unwrap();
    hooks.sort_unstable();
    assert_eq!(String::from_utf8(hooks).unwrap().trim(), "001122");
}

#[test]
fn what_the_machine_lacks_leaves_a_variable_unset_and_stops_a_command() {
    let lab = Lab::new();
    let run = |script: &str| {
        lab.write("supervisor.toml", shell_job(1, script) + "env.HCA = '={node.hca}'");
        let mut command = lab.command(["up"]);
        command.env("RINGKEEPER_SYSROOT", lab.path(""));
        let mut up = lab.spawn(command);
        (up.await_exit(), up.terminal())
    };
    let (code, terminal) = run("echo on {node.interface} with ${HCA-no RDMA}");
    assert!(code == Some(0) && terminal.contains("on lo with no RDMA"), "{terminal}");
    let (code, terminal) = run("echo {node.gid_index}");
    assert!(
        code == Some(1) && terminal.contains("no value for \"echo {node.gid_index}\""),
        "{terminal}"
    );
}

const WARM_RANK: &str = r#"
import json, os, sys
if "RINGKEEPER_PARKED" in os.environ:
    open(f"parked-{os.getpid()}", "w")
    line = sys.stdin.readline() or sys.exit()
    os.environ.clear()
    os.environ.update(json.loads(line))
os.execvp("test-rank", ["test-rank"])
"#;

#[test]
fn a_parked_replacement_takes_over_and_one_that_has_died_is_done_without() {
    let lab = Lab::new();
    lab.write("rank.py", WARM_RANK);
    let mut up = lab.up("command = ['python3', 'rank.py']\nrestart.warm = true");
    let next_parked = || {
        wait_for("a replacement to be parked", || {
            fs::read_dir(lab.path("")).unwrap().flatten().find_map(|entry| {
                let pid: u32 = entry.file_name().to_str()?.strip_prefix("parked-")?.parse().ok()?;
                fs::remove_file(entry.path()).ok().map(|()| pid)
            })
        })
    };
    let (first, parked) = (lab.await_running_after(0).pids()[0], next_parked());
    kill(first);
    assert_eq!(lab.await_running_after(1).pids(), [parked]);

    let dead = next_parked();
    kill(dead);
    wait_for("it to be reaped", || (!fs::exists(format!("/proc/{dead}")).unwrap()).then_some(()));
    kill(parked);
    lab.await_running_after(2);
    assert_eq!(lab.faults().len(), 2);

    let last = next_parked();
    interrupt(up.pid());
    assert_eq!(up.await_exit(), Some(0));
    assert!(!is_alive(last));
}

#[test]
fn an_incident_says_what_the_last_lines_mean() {
    let lab = Lab::new();
    let script =
        "echo 'torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB'; exit 1";
    assert_eq!(lab.up(&(shell_job(1, script) + "restart.budget = 0")).await_exit(), Some(1));
    let evidence = lab.faults().remove(0).evidence;
    assert!(evidence.len() == 3 && evidence[2].contains("memory"), "{evidence:?}");
}

#[test]
fn the_checks_before_a_launch_warn_and_stop_only_a_job_that_requires_rdma() {
    let lab = Lab::new();
    let job = shell_job(1, "exec sleep 600") + "nodes = 2\n";
    let up = |more: &str| {
        lab.write("supervisor.toml", job.clone() + more);
        let mut command = lab.command(["up", "--local-nodes", "2"]);
        command.env("RINGKEEPER_SYSROOT", lab.path(""));
        lab.spawn(command)
    };
    assert_eq!(up("nccl.require_rdma = true").await_exit(), Some(1));
    let incident = lab.faults().remove(0);
    assert!(
        incident.kind == "start-failed" && incident.evidence[0].contains("rdma"),
        "{incident:?}"
    );

    up("env.GLOO_SOCKET_IFNAME = 'nonesuch0'").await_text("GLOO_SOCKET_IFNAME");
}

#[test]
fn a_node_that_missed_the_order_to_retire_does_not_stay_for_ever() {
    let lab = Lab::new();
    lab.write("supervisor.toml", "command = ['true']");
    assert_eq!(lab.run(["up", "--local-nodes", "2"]).code, Some(0));
    wait_for("the daemons to retire", || lab.processes().is_empty().then_some(()));
    assert_eq!(lab.spawn(lab.command(["node", "n1"])).await_exit(), Some(0));
}
