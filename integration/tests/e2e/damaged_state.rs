//! With a damaged state file, `down` still ends the ranks and says what to do.

use std::fs;

use ringkeeper_integration::process::{freeze, is_alive, kill};
use ringkeeper_integration::{Lab, wait_for};

/// Starts a job, and overwrites `files` in the home's `state` just before the controller dies.
fn damage(files: &[&str], contents: &[u8]) -> (Lab, u32) {
    let lab = Lab::new();
    lab.write("supervisor.toml", "name = 'job'\ncommand = ['sleep', '600']");
    lab.run(["up", "--detach"]);
    let rank = lab.await_running_after(0).pids()[0];
    let controller = lab.status().controller.unwrap().pid;
    freeze(controller);
    files.iter().for_each(|name| fs::write(lab.home().join("state").join(name), contents).unwrap());
    kill(controller);
    wait_for("the controller to end", || (!is_alive(controller)).then_some(()));
    (lab, rank)
}

fn assert_that_down_ends_all(lab: &Lab, rank: u32, advice: &str) {
    let down = lab.run(["down"]);
    assert!(down.code == Some(1) && down.stderr.contains(advice), "{down:?}");
    assert!(down.stderr.contains("(1 found)") && !is_alive(rank), "{down:?}");
    wait_for("the daemons to end", || lab.processes().is_empty().then_some(()));
}

#[test]
fn down_ends_the_ranks_of_a_corrupt_store_and_its_advice_works() {
    let (lab, rank) = damage(&["controller.db", "controller.db-wal"], &[0xa5; 8192]);
    let by_name = lab.run(["down", "job"]);
    assert!(by_name.stderr.contains("with no name") && is_alive(rank), "{by_name:?}");
    assert_that_down_ends_all(&lab, rank, "move it away");

    fs::rename(lab.home().join("state/controller.db"), lab.path("damaged.db")).unwrap();
    assert_eq!(lab.up("command = ['true']").await_exit(), Some(0));
}

#[test]
fn a_store_that_was_emptied_is_not_taken_for_a_new_one() {
    let (lab, rank) = damage(&["controller.db"], b"");
    assert!(lab.run(["status"]).stderr.contains("the file is empty"));
    assert_that_down_ends_all(&lab, rank, "move it away");
}

#[test]
fn down_needs_no_readable_settings() {
    let (lab, rank) = damage(&["machine.json"], b"{");
    assert_that_down_ends_all(&lab, rank, "machine.json is damaged");
}
