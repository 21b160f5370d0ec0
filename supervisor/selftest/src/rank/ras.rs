//! Asks NCCL's RAS as the supervisor does, and keeps its raw reports.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use ringkeeper_core::Short;
use ringkeeper_fabric::ras::{self, Format, Report};
use ringkeeper_proto::env;
use rustix::process::{Signal, getpid, kill_process};

use super::{Rank, VICTIM, sleep_forever, variable};
use crate::notes;

const QUERY_TIMEOUT: Duration = Duration::from_secs(15);
const QUERY_PAUSE: Duration = Duration::from_millis(100);
const CHURNED_COMMUNICATORS: usize = 3;

/// The job is left frozen, and the selftest stops it once it has the result.
pub fn find_frozen_rank(rank: &mut Rank) -> Result<()> {
    let _world = rank.warm_world()?;
    if rank.number == 0 {
        let members = ask("ras-healthy.json")?.members.len();
        ensure!(members == rank.size, "RAS lists {members} of the {} ranks", rank.size);
    }
    rank.peers.barrier()?;
    if rank.is_victim() {
        kill_process(getpid(), Signal::STOP)?;
    } else if rank.number == 0 {
        let (began, victim) = (Instant::now(), Some(VICTIM as u32));
        while !ask("ras-frozen.json")?.unheard().any(|it| it.member.rank == victim) {
            thread::sleep(QUERY_PAUSE);
        }
        let after = Short(began.elapsed());
        notes::write(notes::RESULT, format_args!("RAS reported the frozen rank after {after}"))?;
    }
    sleep_forever()
}

/// Queries are known to crash some versions of NCCL while communicators come and go.
pub fn poll_during_churn(rank: &mut Rank) -> Result<()> {
    static IS_DONE: AtomicBool = AtomicBool::new(false);
    let world = rank.warm_world()?;
    let poll = || {
        let mut answers = vec![ask("ras-last.json").is_ok()];
        while !IS_DONE.load(Relaxed) {
            thread::sleep(QUERY_PAUSE);
            answers.push(ask("ras-last.json").is_ok());
        }
        answers
    };
    let poller = (rank.number == 0).then(|| thread::spawn(poll));
    for _ in 0..CHURNED_COMMUNICATORS {
        let brief = rank.warm_world()?;
        rank.leave(brief)?;
    }
    IS_DONE.store(true, Relaxed);
    let answers = poller.map(|it| it.join().expect("polling does not panic")).unwrap_or_default();
    let (asked, read) = (answers.len(), answers.iter().filter(|it| **it).count());
    ensure!(rank.number != 0 || read > 0, "RAS gave no readable answer to {asked} queries");
    rank.peers.barrier()?;
    rank.all_reduce(&world)?;
    rank.conclude(world, format!("no rank crashed, and {read} of {asked} reports could be read"))
}

/// Asks this rank's own RAS, and keeps the raw answer in a note.
fn ask(note: &str) -> Result<Report> {
    let address: String = variable(env::RAS)?;
    let answer = crate::block_on(async {
        let answer = ras::ask(&*address, Format::Json, QUERY_TIMEOUT).await;
        answer.with_context(|| format!("RAS at {address}"))
    })?;
    notes::write(note, &answer)?;
    Report::parse(&answer).with_context(|| format!("RAS's report cannot be read; it is {note}"))
}
