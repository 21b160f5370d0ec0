//! Turns samples of a rank's processes and counter page into ages.

use std::path::Path;
use std::time::Duration;

use ringkeeper_page::{Reader, Snapshot};
use ringkeeper_proto::millis;
use ringkeeper_proto::node::{Counters, Process, Stopped};

use super::process_tracker::{Activity, ProcessTracker};
use super::progress_ages::ProgressAges;

/// A tree counts as working if it uses this many ticks in a window, which is about a tenth.
const WORK_TICKS: u64 = 3;
const WORK_WINDOW: Duration = Duration::from_millis(280);
const MAX_PIDS: usize = 256;

pub(crate) struct Sampler {
    pub tracker: ProcessTracker,
    page: Option<Reader>,
    snapshot: Snapshot,
    progress: ProgressAges,
    heartbeat_age: Duration,
    /// The ages of the snapshot's counters, in the same order.
    counter_ages: Vec<CounterAges>,
    window: Window,
    idle: Duration,
    waited: Duration,
}

#[derive(Default)]
struct CounterAges {
    either: Duration,
    finished: Duration,
}

#[derive(Default)]
struct Window {
    length: Duration,
    ticks_before: u64,
    /// Whether at some sample no process was running or waiting for a disk.
    rested: bool,
}

impl Sampler {
    pub fn new(tracker: ProcessTracker, page: Option<&Path>) -> Self {
        Self {
            tracker,
            page: page.and_then(|path| Reader::open(path).ok()),
            snapshot: Snapshot::default(),
            progress: ProgressAges::default(),
            heartbeat_age: Duration::ZERO,
            counter_ages: Vec::new(),
            window: Window::default(),
            idle: Duration::ZERO,
            waited: Duration::ZERO,
        }
    }

    /// How long the rank has been in one collective, if it is in one.
    pub fn waiting_for(&self) -> Option<Duration> {
        let counters = self.snapshot.counters.iter().zip(&self.counter_ages);
        counters.filter(|(it, _)| it.entered > it.finished).map(|(_, age)| age.either).max()
    }

    /// The time since any of the rank's counters moved.
    pub fn still_for(&self) -> Duration {
        self.counter_ages.iter().map(|age| age.either).min().unwrap_or(Duration::MAX)
    }

    pub fn has_made_progress(&self) -> bool {
        self.snapshot.step.is_some() || self.snapshot.counters.iter().any(|it| it.finished > 0)
    }

    /// Takes one sample. `root` is the pid of the rank's own process.
    pub fn sample(&mut self, elapsed: Duration, root: Option<u32>) {
        self.sample_page(elapsed);
        let activity = self.tracker.sample(elapsed, root);
        self.track_idleness(elapsed, activity);
    }

    fn sample_page(&mut self, elapsed: Duration) {
        let Some(new) = self.page.as_ref().map(Reader::snapshot) else { return };
        let old = &self.snapshot;
        self.progress.advance(elapsed, old, &new);
        self.heartbeat_age = if new.heartbeat == old.heartbeat {
            self.heartbeat_age + elapsed
        } else {
            Duration::ZERO
        };
        let ages = |now: &ringkeeper_page::Counters| {
            let mut before = old.counters.iter().zip(&self.counter_ages);
            let still = |it: &ringkeeper_page::Counters| (it.pid, it.communicator, it.finished);
            before.find(|(it, _)| still(it) == still(now)).map_or_else(
                CounterAges::default,
                |(it, ages)| {
                    let either = if it.entered == now.entered {
                        ages.either + elapsed
                    } else {
                        Duration::ZERO
                    };
                    CounterAges { either, finished: ages.finished + elapsed }
                },
            )
        };
        self.counter_ages = new.counters.iter().map(ages).collect();
        self.snapshot = new;
        if self.waiting_for().is_some() {
            self.waited += elapsed;
        }
    }

    fn track_idleness(
        &mut self,
        elapsed: Duration,
        Activity { cpu_ticks: ticks, is_active }: Activity,
    ) {
        self.idle += elapsed;
        self.window.length += elapsed;
        self.window.rested |= !is_active;
        if self.window.length >= WORK_WINDOW {
            let window = std::mem::replace(
                &mut self.window,
                Window { ticks_before: ticks, ..Window::default() },
            );
            if ticks >= window.ticks_before + WORK_TICKS || !window.rested {
                self.idle = Duration::ZERO;
            }
        }
        if self.snapshot.busy {
            self.idle = Duration::ZERO;
        }
    }

    /// Whether every age that a timeout applies to is far below the shortest timeout.
    pub fn is_quiet(&self) -> bool {
        const MAX_QUIET_AGE: Duration = Duration::from_millis(400);
        let mut counters = self.snapshot.counters.iter().zip(&self.counter_ages);
        self.tracker.stopped().is_none()
            && (self.snapshot.heartbeat.is_none() || self.heartbeat_age < MAX_QUIET_AGE)
            && counters.all(|(it, age)| it.entered == it.finished || age.either < MAX_QUIET_AGE)
    }

    /// A report with only the fields that sampling provides.
    pub fn report(&self) -> Process {
        let stopped = self.tracker.stopped();
        let counters =
            self.snapshot.counters.iter().zip(&self.counter_ages).map(|(it, age)| Counters {
                communicator: it.communicator,
                entered: it.entered,
                finished: it.finished,
                latest: it.latest.as_ref().map(ToString::to_string),
                age_ms: millis(age.either),
                finished_age_ms: millis(age.finished),
            });
        Process {
            stopped: stopped.map(|(it, age)| Stopped { pid: it.pid, age_ms: millis(age) }),
            stopped_title: stopped.map(|(it, _)| it.title.clone()).unwrap_or_default(),
            heartbeat_age_ms: self.snapshot.heartbeat.map(|_| millis(self.heartbeat_age)),
            idle_ms: millis(self.idle),
            step: self.snapshot.step,
            step_age_ms: millis(self.progress.step),
            first_progress_age_ms: self.progress.first.map(millis),
            counters: counters.collect(),
            waited_ms: millis(self.waited),
            own_pids: self.tracker.own_pids().take(MAX_PIDS).collect(),
            ..Process::default()
        }
    }
}
