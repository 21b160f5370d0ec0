//! Detects an HTTP engine that hangs, and tells that from idleness and from a long prefill.
//!
//! An engine is stalled for as long as it owes a token and neither a stream nor a metric moves. An
//! idle one is asked for a token now and then. The controller decides when a stall has lasted too
//! long.

use std::convert::Infallible;
use std::future::pending;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use backon::{BackoffBuilder, ExponentialBuilder};
use ringkeeper_proto::gateway::Stall;
use tokio::sync::watch;
use tokio::time::{sleep, timeout};

use super::{Adapter, Dialect, QUERY_TIMEOUT, within};
use crate::engine::{Engine, EngineError, Result, Settings};

const MAX_TICK: Duration = Duration::from_millis(250);
/// A quiet engine's metrics are read once in this many ticks.
const TICKS_PER_READING: u32 = 4;

/// Reports stalls and keeps the KV cache saved, for as long as the engine is current.
pub async fn monitor(
    adapter: &Adapter,
    engine: &Engine,
    settings: &Settings,
    report: impl Fn(Option<Stall>),
) -> Infallible {
    let detector = StallDetector {
        adapter,
        engine,
        settings,
        tick: MAX_TICK.min(settings.hang / 16),
        silence: watch::Sender::default(),
        shows_prefill: AtomicBool::new(adapter.dialect == Dialect::LlamaCpp),
    };
    tokio::select! {
        never = detector.measure_silence(report) => never,
        never = detector.read_metrics() => never,
        never = detector.probe() => never,
        never = adapter.slots.keep_saved(&adapter.client) => never,
    }
}

/// How long a token has been owed with no progress.
#[derive(Clone, Copy, Default)]
struct Silence {
    total: Duration,
    /// The part of that time in which any work would have shown.
    observed: Duration,
}

struct StallDetector<'a> {
    adapter: &'a Adapter,
    engine: &'a Engine,
    settings: &'a Settings,
    tick: Duration,
    silence: watch::Sender<Silence>,
    /// Whether a prefill can be told from a hang.
    shows_prefill: AtomicBool,
}

impl StallDetector<'_> {
    /// Measures and reports the silence. It counts ticks and reads no clock, so that a pause of the
    /// gateway is not held against the engine.
    async fn measure_silence(&self, report: impl Fn(Option<Stall>)) -> Infallible {
        let (activity, mut silence) = (&self.engine.activity, Silence::default());
        loop {
            sleep(self.tick).await;
            if activity.take_progress() || !activity.is_generating() {
                silence = Silence::default();
            } else {
                silence.total += self.tick;
                let is_blind = !self.shows_prefill.load(Relaxed)
                    || activity.has_unseen_work(self.settings.hang / 4);
                silence.observed += if is_blind { Duration::ZERO } else { self.tick };
            }
            self.silence.send_replace(silence);
            report(self.stall(silence));
        }
    }

    fn stall(&self, Silence { total, observed }: Silence) -> Option<Stall> {
        let Settings { hang, busy, .. } = *self.settings;
        let age = observed.max(total.saturating_sub(busy.saturating_sub(hang)));
        let open = self.engine.activity.open_requests();
        let signs = match (self.adapter.dialect, self.shows_prefill.load(Relaxed)) {
            (Dialect::LlamaCpp, _) => "it has reported no batch of a prefill either",
            (_, true) => "its metrics show no prefill either",
            (_, false) => "it has no metrics that would show a prefill",
        };
        (age >= hang / 4).then(|| Stall {
            epoch: self.engine.epoch,
            age_ms: age.as_millis() as u64,
            evidence: vec![
                format!("the engine has given no token for {total:.1?}; open requests: {open}"),
                signs.into(),
            ],
        })
    }

    /// Counts a change in a silent engine's metrics as progress.
    async fn read_metrics(&self) -> Infallible {
        if self.adapter.dialect == Dialect::LlamaCpp {
            return pending().await;
        }
        self.await_metrics().await;
        self.shows_prefill.store(true, Relaxed);
        let mut last = None;
        loop {
            sleep(TICKS_PER_READING * self.tick).await;
            if self.silence.borrow().total.is_zero() {
                last = None;
                continue;
            }
            if let Ok(Some(now)) = self.progress().await
                && last.replace(now.clone()).is_some_and(|before| before != now)
            {
                self.engine.activity.note_progress();
            }
        }
    }

    /// Polls until the metrics have a measure of progress. SGLang's first reply can take many
    /// seconds.
    async fn await_metrics(&self) {
        let pauses = ExponentialBuilder::new().without_max_times().with_min_delay(self.tick);
        let mut has_warned = false;
        for pause in pauses.with_max_delay(self.settings.hang).build() {
            match self.progress().await {
                Ok(Some(_)) => return,
                Err(EngineError::Unavailable(_)) => {}
                _ if has_warned => {}
                _ => {
                    has_warned = true;
                    tracing::warn!(
                        "the engine's /metrics shows no progress, so a hang cannot be told from a \
                         long prefill before timeouts.busy has passed. {}",
                        self.adapter.dialect.metrics_advice()
                    );
                }
            }
            sleep(pause).await;
        }
    }

    /// A text that changes while the engine works, if it has such metrics.
    async fn progress(&self) -> Result<Option<String>> {
        let metrics =
            within(QUERY_TIMEOUT.max(self.settings.hang), self.adapter.client.get_text("/metrics"));
        Ok(self.adapter.dialect.progress_in(&metrics.await?))
    }

    /// Asks for a token when the engine owes none, and when it turns requests away. An idle
    /// engine has its output checked too, so that garbage is found before a client meets it.
    async fn probe(&self) -> Infallible {
        let activity = &self.engine.activity;
        loop {
            let is_wanted = timeout(self.settings.hang, activity.probe_wanted()).await.is_ok();
            if is_wanted || !activity.is_generating() {
                let _work = activity.start_generation();
                while self.adapter.probe().await.is_err() {
                    sleep(TICKS_PER_READING * self.tick).await;
                }
                activity.note_progress();
                if !is_wanted {
                    self.adapter.corruption.request_check();
                }
            }
            sleep(self.tick).await;
        }
    }
}
