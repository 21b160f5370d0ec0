//! Tells a hang from idleness and from a long prefill.
//!
//! An engine is stalled for as long as it has work and neither a stream nor a metric moves. An idle
//! one is given work now and then. The controller decides when a stall has lasted too long.

use std::convert::Infallible;
use std::time::Duration;

use ringkeeper_proto::gateway::Stall;
use tokio::time::sleep;

use super::{Family, Link};
use crate::engine::{Engine, Setup};

const LONGEST_TICK: Duration = Duration::from_millis(250);
/// A quiet engine's metrics are read once in this many ticks.
const TICKS_PER_READING: u32 = 4;

pub async fn run(
    link: &Link,
    engine: &Engine,
    setup: &Setup,
    report: impl Fn(Option<Stall>),
) -> Infallible {
    let watch = Watch { link, engine, setup, tick: LONGEST_TICK.min(setup.hang / 16) };
    let quiet = tokio::sync::watch::Sender::new(Duration::ZERO);
    tokio::select! {
        never = watch.time_the_quiet(&quiet, report) => never,
        never = watch.read_metrics(&quiet) => never,
        never = watch.probe_when_idle() => never,
    }
}

/// For how long there has been work and no sign of it.
type Quiet = tokio::sync::watch::Sender<Duration>;

struct Watch<'a> {
    link: &'a Link,
    engine: &'a Engine,
    setup: &'a Setup,
    tick: Duration,
}

impl Watch<'_> {
    /// It counts ticks and reads no clock, so that its own pause is not held against the engine.
    async fn time_the_quiet(&self, quiet: &Quiet, report: impl Fn(Option<Stall>)) -> Infallible {
        let activity = &self.engine.activity;
        loop {
            sleep(self.tick).await;
            let is_quiet = !activity.take_sign() && activity.open_requests() > 0;
            let age = if is_quiet { *quiet.borrow() + self.tick } else { Duration::ZERO };
            quiet.send_replace(age);
            report(self.stall(age));
        }
    }

    fn stall(&self, quiet: Duration) -> Option<Stall> {
        let activity = &self.engine.activity;
        let is_blind = !self.link.shows_prefill || activity.has_unseen_work();
        let grace =
            if is_blind { self.setup.busy.saturating_sub(self.setup.hang) } else { Duration::ZERO };
        let age = quiet.saturating_sub(grace);
        let open = activity.open_requests();
        let signs = match (self.link.family, self.link.shows_prefill) {
            (Family::LlamaCpp, _) => "it has reported no batch of a prefill either",
            (_, true) => "its metrics show no prefill either",
            (_, false) => "it has no metrics that would show a prefill",
        };
        (age >= self.setup.hang / 4).then(|| Stall {
            epoch: self.engine.epoch,
            age_ms: age.as_millis() as u64,
            evidence: vec![
                format!("the engine has given no token for {quiet:.1?}; open requests: {open}"),
                signs.into(),
            ],
        })
    }

    async fn read_metrics(&self, quiet: &Quiet) -> Infallible {
        if self.link.family == Family::LlamaCpp {
            return std::future::pending().await;
        }
        let mut last = None;
        loop {
            sleep(TICKS_PER_READING * self.tick).await;
            if quiet.borrow().is_zero() {
                last = None;
                continue;
            }
            if let Some(now) = self.link.progress().await
                && last.replace(now.clone()).is_some_and(|before| before != now)
            {
                self.engine.activity.note_sign();
            }
        }
    }

    async fn probe_when_idle(&self) -> Infallible {
        let activity = &self.engine.activity;
        loop {
            sleep(self.setup.hang).await;
            if activity.open_requests() == 0 {
                let _work = activity.generating();
                while self.link.probe().await.is_err() {
                    sleep(TICKS_PER_READING * self.tick).await;
                }
                activity.note_sign();
            }
        }
    }
}
