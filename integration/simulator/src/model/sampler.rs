//! A process as its daemon samples and reports it. A new daemon starts the ages afresh.

use std::time::Duration;

use ringkeeper_core::signal::{self, Breakage, Counters, Ending, Exit, Offer, Sdk, Stopped};
use ringkeeper_core::{Epoch, Part, Rank, RankHealth, StartSignals};
use ringkeeper_node::launch_rules::{SlotState, UNKILLABLE_AFTER};

use super::{Process, Stage};

#[derive(Default)]
pub(super) struct Sampler {
    age: Duration,
    dead_for: Duration,
    stopped_for: Option<Duration>,
    overdue: Duration,
    /// The counters at the last sample.
    seen: (Epoch, u64, u64),
    counters_age: Duration,
    finished_age: Duration,
}

impl Process {
    pub(super) fn sample(&mut self, now: Duration, elapsed: Duration) {
        let sampler = &mut self.sampler;
        sampler.age = now - self.started;
        sampler.dead_for = self.exit.as_ref().map_or(Duration::ZERO, |exit| now - exit.at);
        let stopped_for = sampler.stopped_for.map_or(Duration::ZERO, |age| age + elapsed);
        sampler.stopped_for = (now < self.frozen_until).then_some(stopped_for);
        if self.is_dismissed {
            sampler.overdue += elapsed;
        }
        let before =
            std::mem::replace(&mut sampler.seen, (self.epoch, self.entered, self.finished));
        let aged = |age, is_still| if is_still { age + elapsed } else { Duration::ZERO };
        sampler.counters_age = aged(sampler.counters_age, before == sampler.seen);
        sampler.finished_age = aged(sampler.finished_age, before.2 == self.finished);
    }

    /// Forgets what an earlier daemon knew of the process.
    pub(super) fn adopt(&mut self) {
        self.sampler = Sampler::default();
        self.slot_state = SlotState { is_gone: !self.is_alive(), ..SlotState::new(self.slot) };
    }

    pub(super) fn is_history(&self) -> bool {
        self.slot_state.is_history(self.sampler.dead_for)
    }

    pub(super) fn unkillable(&self) -> Option<u32> {
        (self.is_alive() && self.sampler.overdue >= UNKILLABLE_AFTER).then_some(self.pid)
    }

    pub(super) fn report(&self) -> signal::Process {
        let sampler = &self.sampler;
        let exit = self.exit.as_ref().map(|exit| Exit {
            how: exit.how.clone(),
            ordered: exit.ordered,
            age: sampler.dead_for,
            last_lines: self.last_output.into_iter().map(Into::into).collect(),
            findings: Vec::new(),
        });
        signal::Process {
            pid: Some(self.pid),
            age: sampler.age,
            exit,
            stopped: sampler.stopped_for.map(|age| Stopped { pid: self.pid, age }),
            idle: sampler.counters_age,
            start: StartSignals { inactive_for: sampler.counters_age, ..StartSignals::default() },
            step: self.counters().map(|counters| counters.finished),
            step_age: sampler.finished_age,
            listens: self.stage == Stage::Listening,
            counters: self.counters().into_iter().collect(),
            sdk: self.sdk(),
            abandoned: self.slot_state.abandonment.clone(),
            ..signal::Process::default()
        }
    }

    pub(super) fn health(&self) -> RankHealth {
        let rank = if let Part::Rank(rank) = self.slot.part { rank } else { Rank(0) };
        if let Some(exit) = &self.exit {
            return RankHealth {
                rank,
                has_failed: exit.how != Ending::SUCCESS,
                ..RankHealth::default()
            };
        }
        RankHealth {
            rank,
            has_failed: self.stage == Stage::Broken,
            silence: self.sampler.stopped_for.unwrap_or_default(),
            waited: self
                .counters()
                .filter(Counters::is_waiting)
                .map_or(Duration::ZERO, |it| it.age),
            finished_age: self.counters().map(|counters| counters.finished_age),
        }
    }

    fn counters(&self) -> Option<Counters> {
        (self.program.has_counters() && self.entered > 0).then_some(Counters {
            communicator: self.epoch.0,
            entered: self.entered,
            finished: self.finished,
            age: self.sampler.counters_age,
            finished_age: self.sampler.finished_age,
            ..Counters::default()
        })
    }

    fn sdk(&self) -> Option<Sdk> {
        let breakage = || Breakage { reason: "a peer hung up".into(), peer: None, mismatch: false };
        let offer = || Offer { transports: vec![String::new()], ..Offer::default() };
        (self.program.uses_sdk && self.is_rank() && self.stage != Stage::Loading).then(|| Sdk {
            epoch: self.epoch,
            offer: (self.stage != Stage::Aborting).then(offer),
            ready: matches!(self.stage, Stage::InRing(_) | Stage::Broken),
            breakage: (self.stage == Stage::Broken).then(breakage),
            ..Sdk::default()
        })
    }
}
