//! Our RAS client against the RAS threads of NVIDIA's real NCCL.
//!
//! There are only two ranks. RAS relays a query from rank to rank, so with a third, whether the
//! healthy rank's answer arrives behind the frozen one's would depend on timing.

use std::io::{BufRead, BufReader, Write};
use std::net::SocketAddr;
use std::path::Path;
use std::process::{Child, ChildStdout, Command, Stdio};

use ringkeeper_fabric::ras::{self, Error, Format, MinVersion, Report};
use ringkeeper_integration::process::freeze;
use ringkeeper_integration::{PATIENCE, real_nccl, repository, wait_for};
use rustix::process::{Pid, WaitOptions, waitpid};
use tokio::runtime::Runtime;

struct Rank {
    process: Child,
    output: BufReader<ChildStdout>,
}

impl Rank {
    fn start(library: &Path, rank: u32, all_reduces: u32) -> Self {
        let mut command = Command::new("python3");
        command.arg(repository("integration/tests/e2e/nccl/real_ras.py")).arg(library);
        command.args([rank, all_reduces].map(|it| it.to_string()));
        let mut process = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        Self { output: BufReader::new(process.stdout.take().unwrap()), process }
    }

    fn read_line(&mut self) -> String {
        (&mut self.output).lines().next().expect("the rank has failed").unwrap()
    }

    /// Tells the rank of all ranks, and returns its RAS address.
    fn introduce(&mut self, cards: &str) -> SocketAddr {
        writeln!(self.process.stdin.as_ref().unwrap(), "{cards}").unwrap();
        self.read_line().parse().unwrap()
    }

    /// Returns once every thread of the rank has stopped.
    fn freeze(&self) {
        freeze(self.process.id());
        let waited = waitpid(Some(Pid::from_child(&self.process)), WaitOptions::UNTRACED);
        assert!(waited.unwrap().unwrap().1.stopped());
    }
}

impl Drop for Rank {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}

fn finds_a_rank_behind_and_then_missing(library: &Path, is_2_28: bool) {
    let runtime = Runtime::new().unwrap();
    let mut ranks = [Rank::start(library, 0, 9), Rank::start(library, 1, 8)];
    let cards = ranks.each_mut().map(Rank::read_line).concat();
    let [address, _] = ranks.each_mut().map(|rank| rank.introduce(&cards));
    let ask = |oldest| runtime.block_on(ras::status_if_at_least(oldest, address, PATIENCE));
    let pid = ranks[1].process.id();

    // Until the two threads have connected, each finds the other missing.
    let report = wait_for("RAS to hear both ranks", || {
        Some(ask(MinVersion::V2_28_7).unwrap()).filter(|report| report.unheard().count() == 0)
    });
    let behind = "has launched 8 AllReduce operations, others 9";
    assert_eq!(report.summary(), [format!("RAS: rank 1 (pid {pid} on 127.0.0.1) {behind}")]);
    assert_eq!(report.nccl_version.unwrap().starts_with("2.28."), is_2_28);
    match ask(MinVersion::V2_29) {
        Err(Error::Refused { .. }) if is_2_28 => {}
        Ok(_) if !is_2_28 => {}
        other => panic!("{other:?}"),
    }

    ranks[1].freeze();
    let answer = runtime.block_on(ras::ask(address, Format::Json, PATIENCE)).unwrap();
    assert_eq!(serde_json::from_str::<serde_json::Value>(&answer).is_err(), is_2_28, "{answer}");
    let report = Report::parse(&answer).unwrap();
    let unheard: Vec<_> = report.unheard().map(|it| (it.member.rank, it.member.pid)).collect();
    assert_eq!((unheard, report.suspects.len()), (vec![(Some(1), Some(pid))], 1), "{answer}");
}

#[test]
fn the_ras_of_nccl_2_28_9_is_read_though_its_json_is_invalid() {
    finds_a_rank_behind_and_then_missing(&real_nccl::older(), true);
}

#[test]
fn the_ras_of_the_current_nccl_is_read() {
    finds_a_rank_behind_and_then_missing(&real_nccl::current(), false);
}
