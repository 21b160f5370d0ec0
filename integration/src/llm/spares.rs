//! The warm spares of a job that runs a Python server.

use std::collections::BTreeSet;
use std::fs;
use std::time::Duration;

use ringkeeper_host::process::{Stat, descendants};

use super::Server;
use super::engines::command_line;
use crate::wait_within;

/// A real engine's imports take a quarter of a minute on an idle machine.
const PARKING_TIMEOUT: Duration = Duration::from_mins(5);

/// Waits until each rank has a spare that has made its imports, and returns their pids.
#[track_caller]
pub fn await_parked(server: &Server) -> BTreeSet<u32> {
    let ranks = server.job().pids();
    wait_within(PARKING_TIMEOUT, "the spares to be parked", || {
        let parked: BTreeSet<_> = find(server, &ranks).filter(|pid| awaits_input(*pid)).collect();
        (parked.len() == ranks.len()).then_some(parked)
    })
}

/// The spares that have been started, whether they have made their imports or not.
pub fn find(server: &Server, ranks: &[u32]) -> impl Iterator<Item = u32> {
    let trees: Vec<_> =
        ranks.iter().flat_map(|pid| descendants(*pid)).chain(ranks.to_vec()).collect();
    let runs_spare = |pid: u32| command_line(pid).iter().any(|word| word.ends_with("/spare.py"));
    // A spare may have children of its own for a moment.
    let is_root = move |pid: u32| Stat::of(pid).is_some_and(|stat| !runs_spare(stat.parent));
    let processes = server.lab.processes().into_iter();
    processes.filter(move |pid| !trees.contains(pid) && runs_spare(*pid) && is_root(*pid))
}

/// Whether a process is blocked in reading its standard input.
fn awaits_input(pid: u32) -> bool {
    const READ: &str = if cfg!(target_arch = "aarch64") { "63 0x0 " } else { "0 0x0 " };
    fs::read_to_string(format!("/proc/{pid}/syscall")).is_ok_and(|call| call.starts_with(READ))
}
