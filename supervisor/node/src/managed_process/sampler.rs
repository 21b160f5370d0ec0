//! Turns samples of a rank's processes and counter page into ages.

use std::path::Path;
use std::time::Duration;

use ringkeeper_page::{CounterKind, CounterSource, Reader, Snapshot};
use ringkeeper_proto::millis;
use ringkeeper_proto::node::counters::{Kind, Source};
use ringkeeper_proto::node::{Counters, Process, Stopped};

use super::process_tracker::{Activity, ProcessTracker};
use super::progress_ages::ProgressAges;

/// A tree counts as working if it uses this many ticks in a window, which is about a tenth.
const WORK_TICKS: u64 = 3;
const WORK_WINDOW: Duration = Duration::from_millis(280);
/// A collective is in the background if another finishes this long after it was entered.
const BACKGROUND_AFTER: Duration = Duration::from_secs(1);
const MAX_PIDS: usize = 256;
/// The programs that do the work when an engine compiles a kernel in the middle of a request.
const COMPILERS: [&str; 7] =
    ["nvcc", "cicc", "ptxas", "ptxas-blackwell", "cc1", "cc1plus", "clang"];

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
    long_work_age: Option<Duration>,
    waited: Duration,
}

#[derive(Default)]
struct CounterAges {
    any: Duration,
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
            long_work_age: None,
            waited: Duration::ZERO,
        }
    }

    pub fn has_counters(&self) -> bool {
        !self.snapshot.counters.is_empty()
    }

    /// The time since any of the rank's counters moved.
    pub fn still_for(&self) -> Duration {
        self.counter_ages.iter().map(|age| age.any).min().unwrap_or(Duration::MAX)
    }

    pub fn has_made_progress(&self) -> bool {
        self.progress.first.is_some()
    }

    /// Takes one sample. `root` is the pid of the rank's own process.
    pub fn sample(&mut self, elapsed: Duration, root: Option<u32>) {
        self.sample_page(elapsed);
        let activity = self.tracker.sample(elapsed, root);
        self.track_idleness(elapsed, activity);
        let mut living = self.tracker.children().filter(|it| it.death.is_none());
        self.long_work_age = if self.snapshot.busy || living.any(|it| is_compiler(&it.title)) {
            Some(Duration::ZERO)
        } else {
            self.long_work_age.map(|age| age + elapsed)
        };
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
                    let any = if (it.enqueued, it.entered) == (now.enqueued, now.entered) {
                        ages.any + elapsed
                    } else {
                        Duration::ZERO
                    };
                    CounterAges { any, finished: ages.finished + elapsed }
                },
            )
        };
        self.counter_ages = new.counters.iter().map(ages).collect();
        self.snapshot = new;
        if waits_for_peers(&self.snapshot, &self.counter_ages) {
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
            && counters.all(|(it, age)| it.entered == it.finished || age.any < MAX_QUIET_AGE)
    }

    /// A report with only the fields that sampling provides.
    pub fn report(&self) -> Process {
        let stopped = self.tracker.stopped();
        let counters = self.snapshot.counters.iter().zip(&self.counter_ages).map(report_counters);
        Process {
            stopped: stopped.map(|(it, age)| Stopped { pid: it.pid, age_ms: millis(age) }),
            stopped_title: stopped.map(|(it, _)| it.title.clone()).unwrap_or_default(),
            heartbeat_age_ms: self.snapshot.heartbeat.map(|_| millis(self.heartbeat_age)),
            idle_ms: millis(self.idle),
            long_work_age_ms: self.long_work_age.map(millis),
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

/// Whether the rank is inside a collective. The hook counts one as entered once the host has
/// enqueued it, so its waits are left out while the plugin shows that the GPU is not there yet.
/// So are the plugin's messages, since a receive may be posted long before it is needed, and
/// a collective in the background, during which others finish.
fn waits_for_peers(snapshot: &Snapshot, ages: &[CounterAges]) -> bool {
    let last_finish = ages.iter().map(|age| age.finished).min().unwrap_or_default();
    let is_gpu_behind = snapshot.counters.iter().any(|it| it.enqueued > it.entered);
    let counters = snapshot.counters.iter().zip(ages);
    let mut waits = counters
        .filter(|(it, age)| it.entered > it.finished && age.any < last_finish + BACKGROUND_AFTER);
    waits.any(|(it, _)| match it.source {
        CounterSource::Hook => !is_gpu_behind,
        _ => it.kind == CounterKind::Collectives,
    })
}

/// `title` is the path of a program, or its name in brackets.
fn is_compiler(title: &str) -> bool {
    let name = title.trim_matches(['[', ']']).rsplit('/').next();
    name.is_some_and(|name| COMPILERS.contains(&name))
}

fn report_counters((counters, ages): (&ringkeeper_page::Counters, &CounterAges)) -> Counters {
    let source = match counters.source {
        CounterSource::Sdk => Source::Sdk,
        CounterSource::Plugin => Source::Plugin,
        CounterSource::Hook => Source::Hook,
        _ => Source::Unknown,
    };
    let kind = match counters.kind {
        CounterKind::Collectives => Kind::Collectives,
        CounterKind::Sends => Kind::Sends,
        CounterKind::Receives => Kind::Receives,
        _ => Kind::OtherWaits,
    };
    Counters {
        pid: counters.pid,
        source: source.into(),
        kind: kind.into(),
        communicator: counters.communicator,
        enqueued: counters.enqueued,
        entered: counters.entered,
        synchronizing: Some(counters.synchronizing),
        finished: counters.finished,
        latest: counters.latest.as_ref().map(ToString::to_string),
        age_ms: millis(ages.any),
        finished_age_ms: millis(ages.finished),
    }
}

#[cfg(test)]
mod tests {
    use std::process::Stdio;

    use ringkeeper_page::{Signature, SlotLabel, Writer};

    use super::*;
    use crate::exit_watch::ExitWatcher;

    const TICK: Duration = Duration::from_millis(100);

    #[tokio::test]
    async fn a_wait_for_the_ranks_own_gpu_is_not_a_wait_for_its_peers() {
        let page = tempfile::NamedTempFile::new().unwrap();
        ringkeeper_page::create_at(page.path()).unwrap();
        let writer = Writer::open(page.path()).unwrap();
        let claim = |communicator, source| {
            let kind = CounterKind::Collectives;
            writer.claim_labelled(SlotLabel { pid: 1, communicator, source, kind }).unwrap()
        };
        let (mut plugin, mut hook) =
            (claim(1, CounterSource::Plugin), claim(2, CounterSource::Hook));
        let no_process = ProcessTracker::new(u32::MAX, ExitWatcher::new());
        let mut sampler = Sampler::new(no_process, Some(page.path()));
        let mut sample = || {
            sampler.sample(TICK, None);
            let report = sampler.report();
            (report.waited_ms, report.counters[0].age_ms)
        };
        assert_eq!([sample(), sample()], [(0, 0), (0, 100)]);

        // Enqueueing starts the age anew, so the GPU has the whole timeout to get there.
        hook.enter(Signature::BARRIER);
        writer.enqueue(plugin.index());
        assert_eq!([sample(), sample()], [(0, 0), (0, 100)]);
        plugin.enter(Signature::BARRIER);
        assert_eq!(sample(), (100, 0));

        // When NCCL reports the kernel's end too early, the hook still shows the wait.
        plugin.finish(Signature::BARRIER);
        assert_eq!(sample(), (200, 0));

        // An open receive is no wait either.
        hook.finish(Signature::BARRIER);
        let (source, kind) = (CounterSource::Plugin, CounterKind::Receives);
        let label = SlotLabel { pid: 1, communicator: 3, source, kind };
        let mut receives = writer.claim_labelled(label).unwrap();
        receives.enter_message();
        assert_eq!(sample(), (200, 100));
    }

    #[tokio::test]
    async fn a_collective_in_the_background_is_not_a_wait_while_others_finish() {
        let page = tempfile::NamedTempFile::new().unwrap();
        ringkeeper_page::create_at(page.path()).unwrap();
        let writer = Writer::open(page.path()).unwrap();
        let [mut saving, mut training] = [1, 2].map(|communicator| {
            let (source, kind) = (CounterSource::Plugin, CounterKind::Collectives);
            writer.claim_labelled(SlotLabel { pid: 1, communicator, source, kind }).unwrap()
        });
        let no_process = ProcessTracker::new(u32::MAX, ExitWatcher::new());
        let mut sampler = Sampler::new(no_process, Some(page.path()));
        saving.enter(Signature::BARRIER);
        for _ in 0..100 {
            training.enter(Signature::BARRIER);
            training.finish(Signature::BARRIER);
            sampler.sample(TICK, None);
        }
        assert_eq!(sampler.report().waited_ms, millis(BACKGROUND_AFTER));
    }

    #[tokio::test]
    async fn a_compiler_under_the_rank_is_long_work() {
        let mut compiler = tokio::process::Command::new("sh");
        let _compiler =
            compiler.arg0("nvcc").stdin(Stdio::piped()).kill_on_drop(true).spawn().unwrap();
        let tracker = ProcessTracker::new(std::process::id(), ExitWatcher::new());
        let mut sampler = Sampler::new(tracker, None);
        assert_eq!(sampler.report().long_work_age_ms, None);
        let is_seen = async {
            while sampler.report().long_work_age_ms != Some(0) {
                tokio::time::sleep(Duration::from_millis(5)).await;
                sampler.tracker.find();
                sampler.sample(TICK, None);
            }
        };
        tokio::time::timeout(Duration::from_secs(60), is_seen).await.expect("the compiler's title");
    }

    #[test]
    fn compilers_are_known_by_path_or_name() {
        let titles = ["/usr/local/cuda/bin/nvcc", "[cc1plus]", "ptxas", "/opt/nvcc/python", "cc"];
        assert_eq!(titles.map(is_compiler), [true, true, true, false, false]);
    }
}
