//! RAS: answers `STATUS` at `NCCL_RAS_ADDR`, with what the other ranks say when asked.
//!
//! It prints a line for each `STATUS`, so that tests can count the queries.

mod report;

use std::io::{self, BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Mutex, Once};
use std::time::Duration;
use std::{env, thread};

use report::{Answer, Report};

use crate::communicator::Communicator;
use crate::mesh;

/// How long a peer may take before it counts as unresponsive.
const PEER_PATIENCE: Duration = Duration::from_secs(5);

static COMMUNICATORS: Mutex<Vec<&'static Communicator>> = Mutex::new(Vec::new());

/// Returns the port at which peers can ask about this rank.
pub fn register(communicator: &'static Communicator) -> u16 {
    static LISTENING: Once = Once::new();
    // The real default of 28028 is shared by all processes, so a test must not take it.
    LISTENING.call_once(|| {
        let address = env::var("NCCL_RAS_ADDR").ok();
        if let Some(Ok(listener)) = address.map(TcpListener::bind) {
            thread::spawn(move || {
                for client in listener.incoming().flatten() {
                    thread::spawn(move || converse(&client));
                }
            });
        }
    });
    COMMUNICATORS.lock().unwrap().push(communicator);
    let (listener, port) = mesh::listen().expect("a port on loopback");
    thread::spawn(move || {
        for peer in listener.incoming().flatten() {
            let counts = communicator.counts.each_ref().map(|count| count.load(SeqCst));
            let answer = (!communicator.ended.load(SeqCst))
                .then_some((communicator.state.load(SeqCst), counts));
            let _ = serde_json::to_writer(peer, &answer);
        }
    });
    port
}

fn converse(mut client: &TcpStream) -> io::Result<()> {
    let mut as_json = false;
    for line in BufReader::new(client).lines() {
        let line = line?.to_lowercase();
        let reply = match line.split_whitespace().collect::<Vec<_>>()[..] {
            ["client", "protocol", _] => "SERVER PROTOCOL 2".into(),
            ["timeout", seconds] if seconds.parse::<f64>().is_ok() => "OK".into(),
            ["set", "format", format @ ("text" | "json")] if crate::version() >= 22807 => {
                as_json = format == "json";
                "OK".into()
            }
            ["monitor", ..] if crate::version() >= 22902 => "OK".into(),
            ["status"] | ["verbose", "status"] => {
                eprintln!("RAS is asked for its status");
                let reports = gather();
                let report = if as_json { report::json(&reports) } else { report::text(&reports) };
                return client.write_all(report.as_bytes());
            }
            _ => format!("ERROR: Unknown command {line}"),
        };
        writeln!(client, "{reply}")?;
    }
    Ok(())
}

fn gather() -> Vec<Report> {
    let communicators = COMMUNICATORS.lock().unwrap().clone();
    let living = communicators.into_iter().filter(|it| !it.ended.load(SeqCst));
    let report = |communicator: &Communicator| {
        let formed = communicator.formed.get()?;
        let ranks = formed.mesh.cards.iter().map(|card| (*card, ask(card.ras_port)));
        Some(Report { hash: formed.hash, ranks: ranks.collect() })
    };
    living.filter_map(report).collect()
}

fn ask(port: u16) -> Answer {
    let answer = mesh::call(port).and_then(|peer| {
        peer.set_read_timeout(Some(PEER_PATIENCE))?;
        Ok(serde_json::from_reader(BufReader::new(peer))?)
    });
    match answer {
        Ok(Some((state, counts))) => Answer::Present { state, counts },
        Ok(None) => Answer::Left,
        Err(_) => Answer::Unresponsive,
    }
}
