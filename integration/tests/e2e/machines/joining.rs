//! `invite`, `join` and `leave`, and the relay that they set up.

use std::fs;
use std::io::Write;
use std::os::unix::fs::PermissionsExt;
use std::process::Stdio;

use ringkeeper_integration::process::kill;
use ringkeeper_integration::{Lab, wait_for};

use super::*;

#[test]
fn a_job_started_on_one_machine_runs_on_all_and_the_daemons_stay() {
    let [a, b, c] = cluster(&[]);
    let mut up = b.up(&job_on(3, "echo $RINGKEEPER_ADDRESS > \"$RINGKEEPER_HOME/ran\""));
    assert_eq!(up.await_exit(), Some(0));

    let addresses = [&a, &b, &c].map(|lab| fs::read_to_string(lab.home().join("ran")).unwrap());
    assert_eq!(addresses, ["127.0.0.1\n", "127.0.0.2\n", "127.0.0.3\n"]);
    assert_eq!(node_names(&c), ["a", "b", "c"]);
    assert_eq!(c.status().controller.map(|it| it.pid), own_controller(&a));
    let settings = b.home().join("state/machine.json");
    assert_eq!(fs::metadata(&settings).unwrap().permissions().mode() & 0o777, 0o600);
    assert!(fs::read_to_string(settings).unwrap().contains("\"authority\": null"));
}

#[test]
fn neither_a_killed_relay_nor_a_killed_leader_nor_new_settings_touch_a_rank() {
    let [a, b] = cluster(&[]);
    a.write("supervisor.toml", job_on(2, "exec sleep 600"));
    succeeded(a.run(["up", "--detach"]));
    let before = a.await_running_after(0);
    for lab in [&b, &a] {
        let old = own_controller(lab).unwrap();
        kill(old);
        wait_for("a new controller", || own_controller(lab).filter(|new| *new != old));
        succeeded(b.run(["join"]));
    }
    succeeded(b.run(["join", "--spare"]));
    assert_eq!(a.status().nodes[1].state, "spare");
    let after = b.await_running_after(0);
    assert_eq!((after.epoch, after.pids()), (1, before.pids()));
}

#[test]
fn founding_a_cluster_leaves_a_running_job_alone() {
    let (a, b) = (Lab::new(), Lab::new());
    let _up = a.up(&job_on(1, "exec sleep 600"));
    let before = a.await_running_after(0);
    assert_fails(a.run(["invite", "--listen", "127.0.0.1", "--name", "x"]), 2, "supervisor down");
    succeeded(invite(&a, &[]).join(&b, &["--name", "b"]));
    let after = b.await_running_after(0);
    assert_eq!((after.epoch, after.pids()), (1, before.pids()));
}

#[test]
fn a_token_may_come_from_standard_input_or_a_variable_and_reaches_no_daemon() {
    let [a, b, c] = [Lab::new(), Lab::new(), Lab::new()];
    let Invitation { address, token } = invite(&a, &[]);
    let mut piped = b.command(["join", &address, "--name", "b"]);
    let mut piped =
        piped.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap();
    writeln!(piped.stdin.take().unwrap(), "{token}").unwrap();
    assert!(piped.wait().unwrap().success());
    let mut by_variable = c.command(["join", &address, "--name", "c"]);
    assert!(by_variable.env("RINGKEEPER_TOKEN", &token).output().unwrap().status.success());

    assert_eq!(node_names(&a), ["b", "c", "n0"]);
    assert_eq!(ringkeeper_host::process::marked_with("RINGKEEPER_TOKEN", &token), [0; 0]);
}

#[test]
fn of_two_machines_with_one_name_only_one_joins() {
    let [a, b, c] = [Lab::new(), Lab::new(), Lab::new()];
    let invitation = invite(&a, &[]);
    succeeded(invitation.join(&b, &["--name", "twin"]));
    assert_fails(invitation.join(&c, &["--name", "twin"]), 1, "choose another with --name");
    assert_fails(invitation.join(&c, &["--name", "../x"]), 2, "letters, digits");
    // Joining again changes nothing.
    let daemon = own_controller(&b);
    succeeded(invitation.join(&b, &["--name", "twin"]));
    assert_eq!(own_controller(&b), daemon);
    assert_fails(invite(&c, &[]).join(&b, &[]), 2, "supervisor leave");
}

#[test]
fn a_machine_leaves_once_no_rank_is_on_it_and_finds_its_own_past_again() {
    let (a, b) = (Lab::new(), Lab::new());
    assert_eq!(b.up(&job_on(1, "echo alone")).await_exit(), Some(0));
    succeeded(invite(&a, &[]).join(&b, &["--name", "b"]));
    a.write("supervisor.toml", job_on(2, "echo together; exec sleep 600"));
    succeeded(a.run(["up", "--detach"]));
    wait_for("the cluster's first run", || b.logs().contains("together").then_some(()));
    assert!(!b.logs().contains("alone"));
    assert_fails(b.run(["leave"]), 2, "supervisor drain");

    succeeded(b.run(["down"]));
    assert_fails(a.run(["leave"]), 2, "b is still in it");
    succeeded(b.run(["leave"]));
    assert_eq!((b.processes(), node_names(&a)), (vec![], vec!["n0".into()]));
    assert!(b.logs().contains("alone") && !b.logs().contains("together"));
    succeeded(a.run(["leave"]));
    assert_eq!(a.processes(), [0; 0]);
}

#[test]
fn without_its_founder_a_machine_says_so_and_it_follows_one_that_has_moved() {
    let [a, b] = cluster(&[]);
    power_off(&[&a]);
    assert_fails(b.run(["status"]), 1, "cannot reach the leading controller at 127.0.0.1:");

    let moved = succeeded(a.run(["invite", "--json", "--listen", "127.0.0.9"]));
    let moved: Invitation = serde_json::from_str(&moved.stdout).unwrap();
    succeeded(b.run(["join", &moved.address]));
    assert_eq!(node_names(&b), ["a", "b"]);

    power_off(&[&a, &b]);
    assert_fails(b.run(["down"]), 1, "supervisor join");
    succeeded(b.run(["leave", "--force"]));
    assert_eq!(b.processes(), [0; 0]);
}

#[test]
fn wrong_addresses_are_refused_with_the_right_ones() {
    let lab = Lab::new();
    assert_fails(lab.run(["invite", "--listen", "0.0.0.0"]), 2, "other machines reach");
    let with = |flag, value| lab.run(["invite", "--listen", "127.0.0.1", flag, value]);
    assert_fails(with("--ring-interface", "nothing0"), 2, "127.0.0.1 (lo)");
    assert_fails(with("--ring-address", "0.0.0.0"), 2, "127.0.0.1 (lo)");
    assert_fails(with("--expires", "1y"), 2, "30 days");
    let taken = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let taken = taken.local_addr().unwrap().to_string();
    assert_fails(lab.run(["invite", "--listen", &taken]), 2, "cannot listen on");
    assert_fails(lab.run(["join", &taken]), 2, "supervisor invite");
    assert!(lab.processes().is_empty() && !lab.home().join("state/machine.json").exists());
}

#[test]
fn settings_that_cannot_be_read_are_left_untouched() {
    let lab = Lab::new();
    lab.write("supervisor.toml", job_on(1, "true"));
    fs::create_dir_all(lab.home().join("state")).unwrap();
    for (text, words) in [("{\"version\": 2}", "Upgrade Ringkeeper"), ("{\"vers", "is damaged")] {
        let path = lab.write("home/state/machine.json", text);
        assert_fails(lab.run(["up"]), 1, words);
        assert_fails(lab.run(["invite", "--listen", "127.0.0.1"]), 1, words);
        assert_eq!(fs::read_to_string(path).unwrap(), text);
    }
}
