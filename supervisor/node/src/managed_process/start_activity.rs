//! Measures how long a rank has done next to nothing, so that a start that hangs can be told from
//! one that is slow.
//!
//! The sampler's idleness is too coarse for that: a download on a slow line is idle by it.

use std::path::Path;
use std::time::{Duration, SystemTime};

use procfs::process::Process;
use ringkeeper_host::process::Stat;

use crate::background_read::Background;

const MIN_INTERVAL: Duration = Duration::from_secs(1);
/// The interval grows to this part of the inactive time, so a rank that idles for days costs nothing.
const INTERVAL_DIVISOR: u32 = 8;
/// This is 3% of one core. The threads of an engine that only waits use less.
const MIN_TICKS_PER_SECOND: f64 = 3.0;
const MIN_BYTES_PER_SECOND: f64 = 4096.0;

#[derive(Default)]
pub(super) struct StartActivity {
    reading: Background<Totals>,
    /// The last reading.
    totals: Option<Totals>,
    since_reading: Duration,
    inactive_for: Duration,
}

/// What a rank has done so far.
#[derive(Clone, Default)]
struct Totals {
    pids: Vec<u32>,
    last_output: Option<SystemTime>,
    cpu_ticks: u64,
    io_bytes: u64,
}

impl StartActivity {
    /// The time between the readings that have shown no work. It never includes time since the last.
    pub fn inactive_for(&self) -> Duration {
        self.inactive_for
    }

    /// Takes one sample of a rank that writes to `log`. `pids` lists its processes.
    pub fn sample(&mut self, elapsed: Duration, log: &Path, pids: impl FnOnce() -> Vec<u32>) {
        self.since_reading += elapsed;
        if let Some(totals) = self.reading.take() {
            self.record(totals);
        }
        let interval = MIN_INTERVAL.max(self.inactive_for / INTERVAL_DIVISOR);
        if self.reading.is_idle() && self.since_reading >= interval {
            let (log, pids) = (log.to_owned(), pids());
            self.reading.start(move || Totals::read(&log, pids));
        }
    }

    fn record(&mut self, totals: Totals) {
        let interval = std::mem::take(&mut self.since_reading);
        let has_worked = self.totals.as_ref().is_none_or(|it| totals.shows_work(it, interval));
        self.inactive_for = if has_worked { Duration::ZERO } else { self.inactive_for + interval };
        self.totals = Some(totals);
    }
}

impl Totals {
    fn read(log: &Path, pids: Vec<u32>) -> Self {
        let io_bytes: Option<u64> = pids.iter().map(|pid| io_bytes(*pid)).sum();
        Self {
            last_output: log.metadata().and_then(|it| it.modified()).ok(),
            cpu_ticks: pids.iter().filter_map(|pid| Stat::of(*pid)).map(|it| it.cpu_ticks).sum(),
            // The counts of another user's process are hidden, as those of most containers are.
            io_bytes: io_bytes.or_else(io_bytes_of_machine).unwrap_or(0),
            pids,
        }
    }

    fn shows_work(&self, before: &Self, interval: Duration) -> bool {
        let rate = |now: u64, then: u64| now.abs_diff(then) as f64 / interval.as_secs_f64();
        (&self.pids, self.last_output) != (&before.pids, before.last_output)
            || rate(self.cpu_ticks, before.cpu_ticks) >= MIN_TICKS_PER_SECOND
            || rate(self.io_bytes, before.io_bytes) >= MIN_BYTES_PER_SECOND
    }
}

/// The bytes that a process has read and written, by system calls and through mappings.
fn io_bytes(pid: u32) -> Option<u64> {
    let io = Process::new(pid.try_into().ok()?).ok()?.io().ok()?;
    Some(io.rchar + io.wchar + io.read_bytes + io.write_bytes)
}

/// The bytes that all of the machine's disks have read and written.
fn io_bytes_of_machine() -> Option<u64> {
    let counts = procfs::vmstat().ok()?;
    u64::try_from((counts.get("pgpgin")? + counts.get("pgpgout")?) * 1024).ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The inactive seconds after five readings a second apart, between which `work` is done.
    fn inactive_after(work: impl Fn(&mut Totals)) -> u64 {
        let (mut activity, mut totals) = (StartActivity::default(), Totals::default());
        for _ in 0..5 {
            work(&mut totals);
            activity.since_reading = Duration::from_secs(1);
            activity.record(totals.clone());
        }
        activity.inactive_for().as_secs()
    }

    #[test]
    fn polling_is_no_work_but_a_slow_download_or_a_line_of_output_is() {
        assert_eq!(inactive_after(|_| {}), 4);
        assert_eq!(inactive_after(|it| it.cpu_ticks += 1), 4);
        assert_eq!(inactive_after(|it| it.io_bytes += 800), 4);

        assert_eq!(inactive_after(|it| it.cpu_ticks += 5), 0);
        assert_eq!(inactive_after(|it| it.io_bytes += 20_000), 0);
        assert_eq!(inactive_after(|it| it.pids.push(7)), 0);
        let print = |it: &mut Totals| {
            it.last_output = Some(it.last_output.unwrap_or(SystemTime::UNIX_EPOCH) + MIN_INTERVAL);
        };
        assert_eq!(inactive_after(print), 0);
    }

    #[test]
    fn a_reading_counts_what_a_process_has_written() {
        let log = tempfile::NamedTempFile::new().unwrap();
        let before = Totals::read(log.path(), vec![std::process::id()]);
        std::fs::write(&log, [0; 100_000]).unwrap();
        let after = Totals::read(log.path(), vec![std::process::id()]);
        assert!(after.io_bytes >= before.io_bytes + 100_000);
        assert!(after.last_output.is_some());
    }
}
