//! Carries one request to its end, across as many engines as that takes.
//!
//! Each attempt tells the engine what the transcript has so far, so starting and resuming are the
//! same thing. An attempt ends when its epoch does, not when its connection breaks: a frozen engine
//! never breaks one.

use std::sync::Arc;
use std::time::Duration;

use axum::http::StatusCode;
use backon::{BackoffBuilder, ExponentialBuilder};
use futures_util::future::try_join_all;
use tokio::time::{sleep, timeout};

use crate::Gateway;
use crate::answer_writer::AnswerWriter;
use crate::api::{ApiError, Request, Result};
use crate::engine::{Engine, EngineError, Garbage};
use crate::quarantine::Suspect;

/// How many times in a row a healthy engine may fail a request before the client gets the error.
const MAX_FAILURES: u32 = 8;
/// How many engines in a row may end without advancing a request before it is retried alone. One
/// crash proves nothing, since any fault does that to every queued request.
const MAX_CRASHES: u32 = 2;
/// The pauses between attempts on one engine. Jitter at most doubles each, and spreads out the
/// requests that failed together.
const BACKOFF: ExponentialBuilder = ExponentialBuilder::new()
    .with_min_delay(Duration::from_millis(10))
    .with_max_delay(Duration::from_millis(500))
    .with_jitter()
    .without_max_times();

/// Generates the rest of an answer, and returns once it is finished or has failed.
/// If the engine refuses a translated reasoning effort, the model's own is used.
pub async fn run(request: Request, writer: &AnswerWriter) -> Result<()> {
    let (gateway, request) = (&*writer.gateway, &Arc::new(request));
    let outcome = Generator { gateway, request, writer }.follow_epochs().await;
    let may_be_effort = outcome.as_ref().is_err_and(ApiError::may_refuse_effort);
    let Some(plain) = may_be_effort.then(|| request.without_effort()).flatten() else {
        return outcome;
    };
    Generator { gateway, request: &Arc::new(plain), writer }.follow_epochs().await
}

struct Generator<'a> {
    gateway: &'a Gateway,
    request: &'a Arc<Request>,
    writer: &'a AnswerWriter,
}

impl Generator<'_> {
    async fn follow_epochs(&self) -> Result<()> {
        let Gateway { quarantine, upstream, .. } = self.gateway;
        let (mut crashes, mut has_begun_anew) = (0, false);
        while !self.writer.answer().transcript.is_finished() {
            if crashes == MAX_CRASHES {
                self.try_alone(quarantine.admit()).await?;
                crashes = 0;
                continue;
            }
            let engine = self.await_engine().await?;
            let Some(()) = upstream.during(&engine, quarantine.emptied()).await else { continue };
            let progress = self.writer.progress();
            upstream.during(&engine, self.finish_with(&engine)).await.transpose()?;
            crashes = if progress.has_changed().unwrap_or(true) { 0 } else { crashes + 1 };
            if engine.garbage.get().is_some_and(|garbage| self.holds(garbage)) {
                self.writer.discard_entry();
                // The request itself may be what corrupts engines, so it gets only one more.
                if std::mem::replace(&mut has_begun_anew, true) || !self.writer.begin_anew() {
                    let message = "The engine broke and gave garbage, so it is being restarted. \
                                   Discard this answer, and send the request again.";
                    return Err(ApiError::new(StatusCode::BAD_GATEWAY, "engine_corrupt", message));
                }
            }
        }
        Ok(())
    }

    /// Whether the answer is unfinished and ends in garbage, from which no engine should go on.
    fn holds(&self, garbage: &Garbage) -> bool {
        let transcript = &self.writer.answer().transcript;
        !transcript.is_finished() && transcript.choices().iter().any(|it| garbage.is_in(it))
    }

    /// Runs the request alone on the engine until it makes progress. Fails it if the engine ends
    /// first.
    async fn try_alone(&self, suspect: Suspect<'_>) -> Result<()> {
        // Wait for an engine before queueing for the turn too. Otherwise each suspect would wait
        // out its own hold in turn, and the holds would add up.
        self.await_engine().await?;
        let _turn = suspect.turn().await;
        let (engine, mut progress) = (self.await_engine().await?, self.writer.progress());
        let trial = async {
            tokio::select! {
                outcome = self.finish_with(&engine) => outcome,
                _ = progress.changed() => Ok(()),
            }
        };
        self.gateway.upstream.during(&engine, trial).await.unwrap_or_else(|| {
            let id = &self.writer.answer().transcript.head.id;
            tracing::warn!("refused {id}: the engine of epoch {} ended on it alone", engine.epoch);
            let message = format!(
                "This request crashes or hangs the engine: that happened {} times in a row, the \
                 last with no other request running. Change it before you send it again.",
                MAX_CRASHES + 1
            );
            Err(ApiError::new(StatusCode::UNPROCESSABLE_ENTITY, "request_crashes_engine", message))
        })
    }

    async fn await_engine(&self) -> Result<Arc<Engine>> {
        let limits = &self.gateway.limits;
        let hold = if self.request.stream { limits.hold } else { limits.unstreamed_hold() };
        self.gateway.engine_within(hold).await
    }

    /// Generates every unfinished choice on one engine.
    async fn finish_with(&self, engine: &Engine) -> Result<()> {
        self.require_same_model(engine)?;
        let _work = engine.activity.start_generation();
        let is_open = |&index: &usize| self.writer.choice(index).finish.is_none();
        let choices =
            (0..self.request.choices).filter(is_open).map(|it| self.finish_choice(engine, it));
        tokio::select! {
            outcome = try_join_all(choices) => outcome.map(drop),
            failure = self.silence_timeout() => Err(failure),
        }
    }

    /// Makes attempts on one engine until the choice is finished or the request has failed.
    async fn finish_choice(&self, engine: &Engine, choice: usize) -> Result<()> {
        let (mut failures, mut pauses) = (0, BACKOFF.build());
        loop {
            let resumed_at = self.writer.choice(choice).tokens;
            let (is_resumed, progress) = (self.writer.answer().is_accepted, self.writer.progress());
            let error = match engine.attempt(self.request, self.writer, choice).await {
                Err(error) => error,
                Ok(()) if is_resumed => break self.log_resumption(engine, choice, resumed_at),
                Ok(()) => break,
            };
            if progress.has_changed().unwrap_or(true) {
                (failures, pauses) = (0, BACKOFF.build());
            }
            match error {
                EngineError::Refused(refusal) => return Err(refusal),
                EngineError::Overloaded(cause) if !self.writer.answer().is_accepted => {
                    let status = StatusCode::TOO_MANY_REQUESTS;
                    return Err(ApiError::new(status, "rate_limit_exceeded", cause));
                }
                EngineError::Unavailable(_) | EngineError::Overloaded(_) => {
                    engine.activity.request_probe()
                }
                EngineError::Failed(_) if failures + 1 < MAX_FAILURES => failures += 1,
                // A dying engine fails everything, and that is no fault of the request.
                EngineError::Failed(_) if !engine.is_healthy().await => failures = 0,
                EngineError::Failed(cause) => {
                    let message = format!("The engine keeps failing this request: {cause}");
                    return Err(ApiError::new(StatusCode::BAD_GATEWAY, "engine_failed", message));
                }
            }
            sleep(pauses.next().expect("the backoff has no end")).await;
        }
        Ok(())
    }

    fn log_resumption(&self, engine: &Engine, choice: usize, cut: u32) {
        let choice = self.writer.choice(choice);
        let cached = choice.finish.map_or(0, |finish| finish.cached_tokens);
        let again =
            choice.prompt_tokens.unwrap_or_default().saturating_add(cut).saturating_sub(cached);
        let (id, epoch) = (&self.writer.answer().transcript.head.id, engine.epoch);
        tracing::info!("resumed {id} in epoch {epoch}: {again} tokens were computed again");
    }

    /// Refuses to continue an answer that another model began, whose token ids mean nothing to this
    /// one.
    fn require_same_model(&self, engine: &Engine) -> Result<()> {
        let transcript = &self.writer.answer().transcript;
        let begun_by = &transcript.head.model;
        if !transcript.has_begun() || begun_by == engine.models.name_for(&self.request.model) {
            return Ok(());
        }
        let message = format!(
            "{begun_by} began this answer and is no longer served. Ask again with a new key."
        );
        Err(ApiError::new(StatusCode::UNPROCESSABLE_ENTITY, "model_changed", message))
    }

    /// Returns an error once the answer has made no progress for too long.
    async fn silence_timeout(&self) -> ApiError {
        let (silence, mut progress) = (self.gateway.limits.silence, self.writer.progress());
        while timeout(silence, progress.changed()).await.is_ok() {}
        ApiError::silent(silence)
    }
}
