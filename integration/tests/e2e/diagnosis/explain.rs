//! `explain`, as a command. Its rules are tested in `supervisor/fabric`.

use std::fs::File;
use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::thread;

use ringkeeper_integration::{Lab, Ran};
use serde_json::{Value, json};

#[test]
fn the_cause_in_one_file_comes_before_its_consequence_in_another() {
    let lab = Lab::new();
    lab.write("head.log", "[rank0]: RuntimeError: Connection closed by peer [10.0.0.2]:7\n");
    let worker =
        lab.write("worker.log", "loading\n[rank1]: RuntimeError: CUDA out of memory.\x07\n");
    let explain = |flags: &[&str]| {
        let mut command = lab.command(["explain", "head.log", "-"].iter().chain(flags));
        Ran::from(command.stdin(File::open(&worker).unwrap()).output().unwrap())
    };
    let ran = explain(&[]);
    assert_eq!(ran.code, Some(1));
    assert!(ran.stdout.starts_with("root cause: gpu-out-of-memory, rank 1\n"), "{ran:?}");
    assert!(ran.stdout.contains("consequences, not causes:\n    head.log:1: "), "{ran:?}");
    assert!(!ran.stdout.contains('\x07'));

    let document: Value = serde_json::from_str(&explain(&["--json"]).stdout).unwrap();
    let root = ["cause", "severity", "ranks", "lines"].map(|key| &document["findings"][0][key]);
    assert_eq!(json!(root), json!(["gpu-out-of-memory", "fault", [1], [2]]));
}

#[test]
fn a_log_that_shows_nothing_is_not_called_healthy_and_a_bad_file_is_refused() {
    let lab = Lab::new();
    lab.write("odd.log", "something\nelse");
    let ran = lab.run(["explain", "odd.log"]);
    assert_eq!(ran.code, Some(0));
    assert!(ran.stdout.starts_with("No known cause was recognised in 2 lines."), "{ran:?}");

    lab.write("log.zst", b"\x28\xb5\x2f\xfd....");
    for (file, hint) in
        [("absent.log", "No such file"), (".", "is a folder"), ("log.zst", "zstdcat")]
    {
        let ran = lab.run(["explain", "--json", file]);
        assert!(
            ran.code == Some(2) && ran.stdout.is_empty() && ran.stderr.contains(hint),
            "{ran:?}"
        );
    }
}

/// Gives each caller the next of the answers.
fn ras_port(answers: Vec<String>) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap().to_string();
    thread::spawn(move || {
        for answer in answers {
            let mut client = listener.accept().unwrap().0;
            for line in BufReader::new(client.try_clone().unwrap()).lines().map_while(Result::ok) {
                match line.split(' ').next().unwrap() {
                    "CLIENT" => writeln!(client, "SERVER PROTOCOL 2").unwrap(),
                    "SET" | "TIMEOUT" => writeln!(client, "OK").unwrap(),
                    _ => break,
                }
            }
            client.write_all(answer.as_bytes()).unwrap();
        }
    });
    address
}

#[test]
fn a_live_ras_port_is_asked_twice_before_a_rank_is_called_stuck() {
    let rank = |rank: u32, count: u32| json!({"rank": rank, "host": "10.0.0.1", "pid": 70 + rank, "collective_counts": {"AllReduce": count}});
    let report = json!({"communicators": [{"ranks": [rank(0, 9), rank(1, 8)]}]}).to_string();
    let events = "OK\n[noon] PEER_DEAD: Process 71 on node 10.0.0.1 managing GPU 0 gone\n".into();
    let (lab, address) = (Lab::new(), ras_port(vec![report.clone(), report, events]));
    let ran = lab.run(["explain", "--ras", &address]);
    assert!(
        ran.code == Some(1) && ran.stdout.starts_with("root cause: rank-stuck, rank 1"),
        "{ran:?}"
    );
    let ran = lab.run(["explain", "--ras", &address, "--monitor"]);
    assert_eq!(ran.stdout, "[noon] PEER_DEAD pid 71 on 10.0.0.1: gone\n");
    assert_eq!(lab.run(["explain", "--ras", "no port"]).code, Some(2));
}
