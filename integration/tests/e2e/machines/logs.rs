//! What ranks write on one machine can be read on any.

use std::io::{BufRead, BufReader};
use std::process::Stdio;

use ringkeeper_integration::process::kill;

use super::*;

/// The numbers that a rank has printed, in the order shown.
fn numbers(output: &str, rank: u32) -> Vec<u32> {
    let label = format!("[rank {rank}] ");
    output.lines().filter_map(|line| line.split_once(&label)?.1.parse().ok()).collect()
}

#[test]
fn up_and_logs_show_every_line_of_every_machine_once() {
    let [a, b, c] = cluster(&[]);
    // A machine with two nodes, whose lines must not come twice.
    c.write("supervisor.toml", job_on(1, "true"));
    succeeded(c.run(["up", "--local-nodes", "2"]));
    wait_for("four nodes", || (node_names(&a).len() == 4).then_some(()));

    let mut up = b.up(&job_on(4, "seq 20000"));
    assert_eq!(up.await_exit(), Some(0));
    let (expected, logs): (Vec<_>, _) = ((1..=20_000).collect(), a.logs());
    for rank in 0..4 {
        assert!(numbers(&up.terminal(), rank) == expected, "rank {rank} in the terminal");
        assert!(numbers(&logs, rank) == expected, "rank {rank} in the logs");
    }
    assert!(logs.lines().skip(1).map(|line| line.split(' ').next()).is_sorted());
}

#[test]
fn a_slow_reader_goes_on_where_it_was_under_a_new_leader() {
    let [a, b] = cluster(&[]);
    assert_eq!(a.up(&job_on(2, "seq 20000")).await_exit(), Some(0));
    let mut logs = a.command(["logs"]).stdout(Stdio::piped()).spawn().unwrap();
    let mut lines = BufReader::new(logs.stdout.take().unwrap()).lines().map(Result::unwrap);
    assert!(lines.next().unwrap().starts_with("=="));

    // The pipe holds less than a page, so the rest has yet to be fetched.
    let leader = own_controller(&a).unwrap();
    kill(leader);
    let output = lines.collect::<Vec<_>>().join("\n");
    assert!(logs.wait().unwrap().success());
    assert!([0, 1].iter().all(|rank| numbers(&output, *rank).into_iter().eq(1..=20_000)));
    assert_ne!(b.status().controller.unwrap().pid, leader);
}

#[test]
fn a_machine_that_cannot_be_reached_is_named() {
    let [a, b, c] = cluster(&[]);
    let up = a.up(&job_on(3, "echo 7; exec sleep 600"));
    wait_for("all ranks", || (up.terminal().matches("] 7").count() == 3).then_some(()));

    power_off(&[&c]);
    up.await_text("the output of c is missing");
    let logs = succeeded(b.run(["logs"]));
    assert!(logs.stderr.contains("the output of c is missing"), "{logs:?}");
    assert_eq!(logs.stdout.matches("] 7").count(), 2);

    power_off(&[&a]);
    let logs = succeeded(b.run(["logs"]));
    assert!(logs.stderr.contains("only what ranks wrote on this machine"), "{logs:?}");
    assert_eq!(logs.stdout.matches("] 7").count(), 1);
}

#[test]
fn each_machine_keeps_the_logs_of_its_newest_runs_only() {
    let [a, b] = cluster(&[]);
    // Numbered above the run to come, which is kept because it lives.
    (10..520).for_each(|run| fs::create_dir(b.home().join(format!("logs/{run}"))).unwrap());
    let up = a.up(&job_on(2, "echo 7; exec sleep 600"));
    up.await_text("[rank 1] 7");
    let exists = |run: u64| b.home().join(format!("logs/{run}")).exists();
    assert_eq!([1, 19, 20, 519].map(exists), [true, false, true, true]);
}
