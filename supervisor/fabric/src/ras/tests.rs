use std::io::{BufRead, BufReader, Write};
use std::net::{SocketAddr, TcpListener};
use std::thread;
use std::time::Duration;

use serde_json::{Value, json};

use super::*;

const TIMEOUT: Duration = Duration::from_secs(60);

/// Rank `n` is pid 700 + n on 10.1.0.n.
pub fn rank(rank: u32, process: u32, all_reduces: u64, status: Value) -> Value {
    json!({"rank": rank, "host": format!("10.1.0.{process}"), "pid": 700 + process,
        "status": status, "collective_counts": {"AllGather": 3, "AllReduce": all_reduces}})
}

pub fn document(communicators: Value) -> String {
    let document = json!({"nccl_version": "2.29.2", "communicators": communicators});
    serde_json::to_string_pretty(&document).unwrap()
}

fn summary(answer: &str) -> Vec<String> {
    Report::parse(answer).unwrap().summary()
}

/// Answers one client. An old NCCL knows neither JSON nor monitors.
fn serve(is_old: bool, answer: impl Into<String>) -> SocketAddr {
    let (listener, answer) = (TcpListener::bind("127.0.0.1:0").unwrap(), answer.into());
    let address = listener.local_addr().unwrap();
    thread::spawn(move || {
        let mut client = listener.accept().unwrap().0;
        for line in BufReader::new(client.try_clone().unwrap()).lines().map_while(Result::ok) {
            let _ = match line.split(' ').next().unwrap() {
                "CLIENT" => writeln!(client, "SERVER PROTOCOL 2"),
                "SET" | "MONITOR" if is_old => writeln!(client, "ERROR: Unknown command {line}"),
                "SET" | "TIMEOUT" => writeln!(client, "OK"),
                "MONITOR" => return drop(write!(client, "OK\n{answer}")),
                _ => return drop(write!(client, "{answer}")),
            };
        }
    });
    address
}

#[test]
fn a_rank_of_a_small_communicator_is_named_by_its_place_in_the_largest() {
    let world: Vec<_> = (0..4).map(|n| rank(n, n, 9, json!({}))).collect();
    let pair = [rank(0, 2, 51, json!({})), rank(1, 3, 50, json!({}))];
    let report = Report::parse(&document(json!([{"ranks": pair}, {"ranks": world}]))).unwrap();
    assert_eq!(report.members.len(), 4);
    assert_eq!(
        report.summary(),
        ["RAS: rank 3 (pid 703 on 10.1.0.3) has launched 50 AllReduce operations, others 51"]
    );
}

#[test]
fn the_missing_come_before_those_that_suffer_from_it() {
    let present =
        [rank(0, 0, 9, json!({"async_error": 6})), rank(1, 1, 9, json!({"init_state": 7}))];
    let missing = [
        rank(2, 2, 0, json!({"unresponsive": false})),
        rank(3, 3, 0, json!({"unresponsive": true})),
        rank(4, 4, 0, json!({"unresponsive": true, "considered_dead": true})),
    ];
    assert_eq!(
        summary(&document(json!([{"ranks": present, "missing_ranks": missing}]))),
        [
            "RAS: rank 4 (pid 704 on 10.1.0.4) is considered dead",
            "RAS: rank 3 (pid 703 on 10.1.0.3) does not answer",
            "RAS: rank 2 (pid 702 on 10.1.0.2) has left its communicator",
            "RAS: rank 0 (pid 700 on 10.1.0.0) reports an error: remote process error",
        ]
    );
}

#[test]
fn the_comma_that_nccl_2_28_leaves_out_is_put_back() {
    let missing = |rank| {
        format!("{{\"rank\": {rank}, \"nvml_dev\": 0\r\n  \"status\": {{\"unresponsive\": true}}}}")
    };
    let answer = format!(
        r#"{{"communicators": [{{"ranks": [], "missing_ranks": [{}, {}]}}]}}"#,
        missing(1),
        missing(2)
    );
    assert_eq!(summary(&answer), ["RAS: rank 1 does not answer", "RAS: rank 2 does not answer"]);
}

#[test]
fn text_names_a_dead_rank_once_in_old_and_new_versions() {
    for missing in ["Rank 6 -- GPU 1 managed by process 88 on node 10.1.0.6", "The missing rank: 6"]
    {
        let text = format!(
            "DEAD\n  1 job process is considered dead (unreachable via the RAS network)\n  \
             Process 88 on node 10.1.0.6 managing GPU 1\n\n#0-0 (00ab) INCOMPLETE\n  \
             Missing communicator data from 1 rank\n  {missing}\n"
        );
        assert_eq!(summary(&text), ["RAS: rank 6 (pid 88 on 10.1.0.6) is considered dead"]);
    }
}

#[test]
fn text_blames_the_lowest_count_however_the_ranks_are_grouped() {
    let text = "#0-0 (00ab) MISMATCH
        Communicator ranks have different AllGather operation counts
        9 ranks have launched up to operation 12
        2 ranks have not launched any operations
        Rank 4 -- GPU 0 (NVML 2) managed by process 14 on node 10.1.0.4
        Rank 7 -- [process information not found]
        Rank 1 has launched up to operation 11 -- GPU 0 managed by process 11 on node 10.1.0.1";
    let report = Report::parse(text).unwrap();
    let ranks: Vec<_> = report.still_behind(&report).map(|it| it.member.rank).collect();
    assert_eq!(ranks, [Some(4), Some(7)]);
    let later = Report::parse(&text.replace("operation 12", "operation 13")).unwrap();
    assert_eq!(later.still_behind(&report).count(), 0);
}

#[tokio::test]
async fn an_nccl_without_json_is_read_as_text_and_refuses_a_monitor() {
    let report = status(serve(true, "Job summary\n"), TIMEOUT).await.unwrap();
    assert_eq!(report.summary(), ["RAS: every rank answers, with equal counts"]);
    let monitor = Monitor::open(serve(true, ""), Format::Json, TIMEOUT).await;
    assert!(matches!(monitor, Err(Error::Refused { .. })));
}

#[tokio::test]
async fn an_nccl_that_is_too_old_is_not_asked() {
    for oldest in [MinVersion::V2_28_7, MinVersion::V2_29] {
        let answer = status_if_at_least(oldest, serve(true, "Job summary\n"), TIMEOUT).await;
        assert!(matches!(answer, Err(Error::Refused { .. })), "{answer:?}");
    }
}

#[tokio::test]
async fn a_frozen_endless_or_foreign_answer_is_an_error() {
    let frozen = TcpListener::bind("127.0.0.1:0").unwrap();
    let answer = status(frozen.local_addr().unwrap(), Duration::from_millis(50)).await;
    assert!(matches!(answer, Err(Error::Silent(_))), "{answer:?}");
    let answer = status(serve(false, "x".repeat(17 << 20)), TIMEOUT).await;
    assert!(matches!(answer, Err(Error::TooLarge(_))), "{answer:?}");
    let answer = status(serve(false, "{\"communicators\": [{"), TIMEOUT).await;
    assert!(matches!(answer, Err(Error::Foreign)), "{answer:?}");
}

#[tokio::test]
async fn a_monitor_reads_events_of_both_formats_until_the_process_goes() {
    let object = json!({"timestamp": "noon", "event": "PEER_DEAD", "details": "gone",
        "peer": {"host": "10.1.0.2", "pid": 702, "cuda_devs": [0]}});
    let text = "[noon] PEER_DEAD: Process 702 on node 10.1.0.2 managing GPU 0 gone";
    let address = serve(false, format!("{object:#}\n{text}\n"));
    let mut monitor = Monitor::open(address, Format::Json, TIMEOUT).await.unwrap();
    for _ in 0..2 {
        let event = monitor.next().await.unwrap().unwrap();
        assert_eq!(event.to_string(), "[noon] PEER_DEAD pid 702 on 10.1.0.2: gone");
    }
    assert_eq!(monitor.next().await.unwrap(), None);
}

#[test]
fn a_damaged_event_is_survived() {
    let text = "[noon] PEER_DEAD: Process 702 on node 10.1.0.2 managing GPU 0 gone";
    let object = r#"{"timestamp":"noon","event":"PEER_DEAD","peer":{"host":"10.1.0.2","pid":702}}"#;
    ringkeeper_mangle::survives(&[text, object], 2000, 1 << 20, |bytes| {
        super::Event::parse(&String::from_utf8_lossy(bytes));
    });
}
