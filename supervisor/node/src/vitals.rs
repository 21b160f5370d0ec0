//! Turns samples of a rank's processes and counter page into ages.

use std::collections::BTreeMap;
use std::fs::File;
use std::path::Path;
use std::time::Duration;

use ringkeeper_host::process::{self, Stat};
use ringkeeper_page::{Reader, Snapshot};
use ringkeeper_proto::millis;
use ringkeeper_proto::node::{Counters, Process, Stopped};
use rustix::process::Signal;

/// A tree that spends this many ticks of a window, about a tenth, is at work.
const WORK_TICKS: u64 = 3;
const WORK_WINDOW: Duration = Duration::from_millis(280);
const MOST_PIDS: usize = 256;
const MOST_OPEN_FILES: usize = 4;

pub(crate) struct Vitals {
    /// The keeper, or a container's first process.
    pub ancestor: u32,
    page: Option<Reader>,
    members: BTreeMap<u32, Member>,
    snapshot: Snapshot,
    heartbeat_age: Duration,
    /// In the order of the snapshot's counters.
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
struct Member {
    own_pid: u32,
    stat: Option<File>,
    start_ticks: Option<u64>,
    stopped_for: Option<Duration>,
}

#[derive(Default)]
struct Window {
    length: Duration,
    ticks_before: u64,
    /// At some sample, nothing was running or waiting for a disk.
    rested: bool,
}

impl Vitals {
    pub fn new(ancestor: u32, page: Option<&Path>) -> Self {
        let mut vitals = Self {
            ancestor,
            page: page.and_then(|path| Reader::open(path).ok()),
            members: BTreeMap::new(),
            snapshot: Snapshot::default(),
            heartbeat_age: Duration::ZERO,
            counter_ages: Vec::new(),
            window: Window::default(),
            idle: Duration::ZERO,
            waited: Duration::ZERO,
        };
        vitals.find_members();
        vitals
    }

    pub fn find_members(&mut self) {
        for pid in process::descendants(self.ancestor) {
            let may_stay_open = self.members.len() < MOST_OPEN_FILES;
            self.members.entry(pid).or_insert_with(|| Member {
                own_pid: process::own_pid(pid).unwrap_or(pid),
                stat: may_stay_open.then(|| Stat::open(pid)).flatten(),
                ..Member::default()
            });
        }
    }

    pub fn has_member(&self, pid: u32) -> bool {
        self.members.contains_key(&pid)
    }

    /// How long it has been in one collective, if it is in one.
    pub fn waiting_for(&self) -> Option<Duration> {
        let counters = self.snapshot.counters.iter().zip(&self.counter_ages);
        counters.filter(|(it, _)| it.entered > it.finished).map(|(_, age)| age.either).max()
    }

    /// Since any of its counters moved.
    pub fn still_for(&self) -> Duration {
        self.counter_ages.iter().map(|age| age.either).min().unwrap_or(Duration::MAX)
    }

    pub fn has_made_progress(&self) -> bool {
        self.snapshot.step.is_some() || self.snapshot.counters.iter().any(|it| it.finished > 0)
    }

    /// The processes last seen in the tree that are still the same ones.
    pub fn members(&self) -> impl Iterator<Item = u32> {
        let is_same = |pid, member: &Member| {
            Stat::of(pid).is_some_and(|it| Some(it.start_ticks) == member.start_ticks)
        };
        self.members.iter().filter(move |(pid, member)| is_same(**pid, member)).map(|(pid, _)| *pid)
    }

    pub fn sample(&mut self, elapsed: Duration) {
        self.sample_page(elapsed);
        self.sample_members(elapsed);
    }

    fn sample_page(&mut self, elapsed: Duration) {
        let Some(new) = self.page.as_ref().map(Reader::snapshot) else { return };
        let old = &self.snapshot;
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

    fn sample_members(&mut self, elapsed: Duration) {
        let (mut ticks, mut is_active, keeper) = (0, false, self.ancestor);
        self.members.retain(|pid, member| {
            let stat = member.stat.as_ref().map_or_else(|| Stat::of(*pid), Stat::read);
            let Some(stat) = stat else { return false };
            if *member.start_ticks.get_or_insert(stat.start_ticks) != stat.start_ticks {
                return false;
            }
            let stopped_for = member.stopped_for.map_or(Duration::ZERO, |age| age + elapsed);
            member.stopped_for = stat.is_stopped().then_some(stopped_for);
            ticks += stat.cpu_ticks;
            is_active |= matches!(stat.state, 'R' | 'D');
            if stat.state == 'Z' && stat.parent == keeper {
                // Only a stopped keeper leaves its child unreaped, and the death untold.
                process::signal(keeper, Signal::CONT);
            }
            true
        });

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

    /// No age that a timeout applies to is anywhere near the shortest timeout.
    pub fn is_calm(&self) -> bool {
        const BRIEF: Duration = Duration::from_millis(400);
        let mut counters = self.snapshot.counters.iter().zip(&self.counter_ages);
        self.members.values().all(|member| member.stopped_for.is_none())
            && (self.snapshot.heartbeat.is_none() || self.heartbeat_age < BRIEF)
            && counters.all(|(it, age)| it.entered == it.finished || age.either < BRIEF)
    }

    /// The fields of a report that it knows.
    pub fn report(&self) -> Process {
        let stopped = self.members.iter().filter_map(|(pid, member)| {
            Some(Stopped { pid: *pid, age_ms: millis(member.stopped_for?) })
        });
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
            stopped: stopped.rev().max_by_key(|stopped| stopped.age_ms),
            heartbeat_age_ms: self.snapshot.heartbeat.map(|_| millis(self.heartbeat_age)),
            idle_ms: millis(self.idle),
            step: self.snapshot.step,
            counters: counters.collect(),
            waited_ms: millis(self.waited),
            own_pids: self.members.values().map(|member| member.own_pid).take(MOST_PIDS).collect(),
            ..Process::default()
        }
    }
}
