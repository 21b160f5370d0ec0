//! The supervisor's own processes fail too, and healthy ranks do not notice.

use std::os::unix::fs::PermissionsExt;
use std::time::Duration;

use ringkeeper_host::Home;
use ringkeeper_host::process::Stat;
use ringkeeper_integration::json::Status;
use ringkeeper_integration::process::{freeze, is_alive, kill, parent, thaw};
use ringkeeper_integration::{Lab, wait_for};

use crate::ring_job;

fn daemons(status: Status) -> Option<[u32; 2]> {
    Some([status.controller?.pid, status.nodes.first()?.pid])
}

#[test]
fn a_killed_controller_or_node_comes_back_and_still_supervises() {
    let lab = Lab::new();
    lab.write("supervisor.toml", ring_job(&[]));
    assert_eq!(lab.run(["up", "--detach"]).code, Some(0));
    let before = lab.await_running_after(0);
    for daemon in [0, 1] {
        let old = daemons(lab.status()).unwrap()[daemon];
        kill(old);
        wait_for("a new daemon", || daemons(lab.status()).filter(|new| new[daemon] != old));
        let after = lab.await_running_after(0);
        assert_eq!((after.epoch, after.pids()), (1, before.pids()));
    }

    kill(before.pids()[1]);
    assert_eq!(lab.await_running_after(1).pids()[0], before.pids()[0]);
    let [incident] = &lab.faults()[..] else { panic!("{:?}", lab.faults()) };
    assert_eq!(incident.blame(), ("rank-exited", vec![(1, before.pids()[1])]));
}

#[test]
fn a_frozen_controller_hangs_no_job() {
    let lab = Lab::new();
    let up = lab.up(&ring_job(&[]));
    let before = lab.await_running_after(0);
    freeze(daemons(lab.status()).unwrap()[0]);
    kill(before.pids()[1]);
    up.await_text("recovered from incident");
    assert_eq!(lab.faults()[0].blame(), ("rank-exited", vec![(1, before.pids()[1])]));
}

#[test]
fn down_says_when_it_cannot_know_that_ranks_are_gone() {
    let lab = Lab::new();
    lab.write("supervisor.toml", "command = ['sleep', '600']");
    lab.run(["up", "--detach"]);
    let rank = lab.await_running_after(0).pids()[0];
    // A keeper that ran would continue its daemon.
    freeze(daemons(lab.status()).unwrap()[1]);
    freeze(parent(rank));
    lab.await_job("the node to be missed", |job| job.state == "waiting");
    assert!(lab.run(["down"]).stderr.contains("node n0 is not heard"));
    wait_for("the rank to end", || (!is_alive(rank)).then_some(()));
}

#[test]
fn a_stopped_keeper_is_continued_and_recorded_and_restarts_nothing() {
    let lab = Lab::new();
    let _up = lab.up("command = ['sleep', '600']\ntimeouts.silent = '60s'");
    let before = lab.await_running_after(0);
    let keeper = parent(before.pids()[0]);
    // A controller that is starved may miss a stop, so the keeper is stopped until one is seen.
    let incident = wait_for("an incident", || {
        stop(keeper);
        wait_for("it to be continued", || (!is_stopped(keeper)).then_some(()));
        lab.incidents().pop()
    });
    assert_eq!(incident.kind, "jitter");
    assert!(incident.evidence[0].contains(&format!("its keeper, pid {keeper},")), "{incident:?}");

    // The kernel hangs up on a keeper that is stopped when its daemon dies.
    let daemon = lab.status().nodes[0].pid;
    freeze(daemon);
    stop(keeper);
    kill(daemon);
    wait_for("a new daemon", || (lab.status().nodes.first()?.pid != daemon).then_some(()));
    let after = lab.await_running_after(0);
    assert_eq!((after.epoch, after.pids(), lab.faults().len()), (1, before.pids(), 0));
}

fn is_stopped(pid: u32) -> bool {
    Stat::of(pid).is_some_and(|stat| stat.is_stopped())
}

/// Returns once the process has been seen stopped. The signal is repeated, since a daemon may undo it.
fn stop(pid: u32) {
    wait_for("it to stop", || {
        freeze(pid);
        is_stopped(pid).then_some(())
    });
}

#[test]
fn any_node_with_a_job_revives_the_controller() {
    let lab = Lab::new();
    lab.write("supervisor.toml", "command = ['sleep', '600']\nnodes = 2");
    lab.run(["up", "--detach", "--local-nodes", "2"]);
    lab.await_running_after(0);
    let status = lab.status();
    let others = [status.controller.unwrap().pid, status.nodes[0].pid];
    others.into_iter().for_each(freeze);
    others.into_iter().for_each(kill);

    let is_new = |pid: &u32| *pid != others[0];
    wait_for("the second node to start a controller", || {
        lab.status().controller.map(|it| it.pid).filter(is_new)
    });
    assert_eq!(lab.run(["down"]).code, Some(0));
    wait_for("all to end", || lab.processes().is_empty().then_some(()));
}

#[test]
fn a_pause_of_the_whole_machine_counts_against_nobody() {
    let lab = Lab::new();
    let _up = lab.up(&ring_job(&[]));
    let before = lab.await_running_after(0);
    let everything = lab.processes();
    everything.iter().copied().for_each(freeze);
    // The sleep is the fault.
    std::thread::sleep(Duration::from_secs(3));
    everything.iter().copied().for_each(thaw);

    let far = before.ranks[0].step.unwrap_or(0) + 100;
    let after =
        lab.await_job("more steps", |job| job.ranks.iter().any(|rank| rank.step > Some(far)));
    assert_eq!((after.epoch, after.pids()), (1, before.pids()));
}

#[test]
fn after_a_power_cut_the_same_command_resumes_a_detached_job() {
    const OFF: Duration = Duration::from_secs(1);
    let lab = Lab::new();
    lab.write("supervisor.toml", ring_job(&[]));
    lab.run(["up", "--detach"]);
    lab.await_running_after(0);
    let last_seen = Home::at(lab.home()).unwrap().node_folder("n0").join("last-seen");
    wait_for("the node to record its ranks", || last_seen.exists().then_some(()));
    let everything = lab.processes();
    everything.iter().copied().for_each(freeze);
    everything.iter().copied().for_each(kill);
    wait_for("darkness", || lab.processes().is_empty().then_some(()));
    std::thread::sleep(OFF);
    assert!(lab.run(["status"]).stdout.contains("No controller answers"));

    assert_eq!(lab.run(["up", "--detach"]).code, Some(0));
    lab.await_running_after(1);
    assert_eq!(lab.faults().iter().map(|it| &it.kind).collect::<Vec<_>>(), ["node-lost"]);
    let outage = wait_for("the recovery", || lab.faults()[0].outage_ms);
    assert!(Duration::from_millis(outage) >= OFF, "{outage} ms");
}

#[test]
fn a_killed_gateway_comes_back_at_the_same_address() {
    let lab = Lab::new();
    let _up = lab.up("command = ['sleep', '600']\nserve.listen = '127.0.0.1:0'");
    let before = lab.await_job("a gateway", |job| job.url.is_some() && job.ranks[0].pid.is_some());
    kill(before.gateway_pid.unwrap());
    let after = lab.await_job("another", |job| {
        job.gateway_pid.is_some_and(|pid| Some(pid) != before.gateway_pid)
    });

    let address = before.url.as_ref().unwrap().trim_start_matches("http://");
    wait_for("it to listen", || std::net::TcpStream::connect(address).ok());
    assert_eq!(after.pids(), before.pids());
}

#[test]
fn all_that_a_home_holds_is_closed_to_other_users() {
    let lab = Lab::new();
    std::fs::create_dir_all(lab.home().join("run")).unwrap();
    assert_eq!(lab.up("command = ['true']").await_exit(), Some(0));
    let entries: Vec<_> = std::fs::read_dir(lab.home()).unwrap().map(Result::unwrap).collect();
    assert_eq!(entries.len(), 5);
    for entry in entries {
        assert_eq!(entry.metadata().unwrap().permissions().mode() & 0o777, 0o700, "{entry:?}");
    }
}
