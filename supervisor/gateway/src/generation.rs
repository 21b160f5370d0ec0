//! Carries one request to its end, across as many engines as that takes.
//!
//! Each attempt tells the engine all the tokens received so far, so starting and resuming are the
//! same thing. An attempt ends when its epoch does, not when its connection breaks: a frozen engine
//! never breaks one.

use std::time::Duration;

use axum::http::StatusCode;
use ringkeeper_proto::engine::Generation;
use tokio::sync::{Notify, watch};
use tokio::time::{sleep, timeout};
use tonic::{Code, Status};

use crate::Gateway;
use crate::answers::Answer;
use crate::journal::Name;
use crate::limits::Limits;
use crate::openai::ApiError;
use crate::transcript::{Finish, Piece};
use crate::upstream::Engine;

/// How often in a row an engine that is up may fail a request before the client is told.
const FAILURES: u32 = 8;
const FIRST_PAUSE: Duration = Duration::from_millis(10);
const LONGEST_PAUSE: Duration = Duration::from_secs(1);

pub async fn run(
    gateway: &Gateway,
    name: &Name,
    request: Generation,
    answer: &watch::Sender<Answer>,
) -> Result<(), ApiError> {
    let generator = Generator { gateway, name, request, answer, progress: Notify::new() };
    tokio::select! {
        outcome = generator.follow_epochs() => outcome,
        failure = generator.lose_patience() => Err(failure),
    }
}

struct Generator<'a> {
    gateway: &'a Gateway,
    name: &'a Name,
    request: Generation,
    answer: &'a watch::Sender<Answer>,
    /// Rung when an engine takes the request, and at each token.
    progress: Notify,
}

impl Generator<'_> {
    async fn follow_epochs(&self) -> Result<(), ApiError> {
        let upstream = &self.gateway.upstream;
        loop {
            let engine = upstream.engine().await;
            tokio::select! {
                // In this order, a piece that waits behind a new route is dropped.
                biased;
                () = upstream.withdrawn(&engine) => {}
                outcome = self.persist_with(&engine) => return outcome,
            }
        }
    }

    async fn persist_with(&self, engine: &Engine) -> Result<(), ApiError> {
        self.require_same_model(engine)?;
        let (mut failures, mut pause) = (0, FIRST_PAUSE);
        loop {
            let before = self.generated();
            let Err(status) = self.attempt(engine).await else { return Ok(()) };
            if self.generated() > before {
                (failures, pause) = (0, FIRST_PAUSE);
            }
            match status.code() {
                Code::InvalidArgument => return Err(ApiError::invalid(status.message())),
                Code::OutOfRange => {
                    return Err(ApiError::new(
                        StatusCode::BAD_REQUEST,
                        "context_length_exceeded",
                        status.message(),
                    ));
                }
                Code::Unavailable => {}
                _ => failures += 1,
            }
            if failures == FAILURES {
                let message =
                    format!("The engine keeps failing this request: {}", status.message());
                return Err(ApiError::new(StatusCode::BAD_GATEWAY, "engine_failed", message));
            }
            sleep(pause).await;
            pause = LONGEST_PAUSE.min(2 * pause);
        }
    }

    async fn attempt(&self, engine: &Engine) -> Result<(), Status> {
        let (request, resumed_at) = {
            let answer = self.answer.borrow();
            let (seed, generated) =
                (answer.transcript.head.seed, answer.transcript.tokens().to_vec());
            let resumed_at = answer.is_taken().then_some(generated.len());
            (
                Generation { epoch: engine.epoch, seed, generated, ..self.request.clone() },
                resumed_at,
            )
        };
        let mut pieces = engine.client.clone().generate(request).await?.into_inner();
        self.answer
            .send_modify(|answer| answer.transcript.head.model.clone_from(&engine.model.name));
        self.progress.notify_one();

        while let Some(piece) = pieces.message().await? {
            if self.generated() > engine.model.context_tokens as usize {
                return Err(Status::internal("it has generated more than its context holds"));
            }
            let piece = Piece::from(piece);
            let finish = piece.finish;
            self.record(piece);
            self.gateway.upstream.saw_token(engine.epoch);
            if let Some(finish) = finish {
                if let Some(cut) = resumed_at {
                    self.log_resumption(engine.epoch, cut, finish);
                }
                return Ok(());
            }
        }
        Err(Status::internal("it ended the stream before the answer"))
    }

    fn record(&self, piece: Piece) {
        self.gateway.journal.append(self.name, &self.answer.borrow().transcript.lines_for(&piece));
        self.answer.send_modify(|answer| answer.transcript.push(piece));
        self.progress.notify_one();
    }

    fn log_resumption(&self, epoch: u64, cut: usize, finish: Finish) {
        let again =
            (finish.prompt_tokens as usize + cut).saturating_sub(finish.cached_tokens as usize);
        let id = &self.answer.borrow().transcript.head.id;
        tracing::info!("resumed {id} in epoch {epoch}: {again} tokens were computed again");
    }

    /// One model's tokens mean nothing to another.
    fn require_same_model(&self, engine: &Engine) -> Result<(), ApiError> {
        let transcript = &self.answer.borrow().transcript;
        let begun_by = &transcript.head.model;
        if transcript.tokens().is_empty() || *begun_by == engine.model.name {
            return Ok(());
        }
        let message = format!(
            "{begun_by} began this answer and is no longer served. Ask again with a new key."
        );
        Err(ApiError::new(StatusCode::UNPROCESSABLE_ENTITY, "model_changed", message))
    }

    /// Ends once the request has been held too long, or its engine has been silent too long.
    async fn lose_patience(&self) -> ApiError {
        let Limits { hold, silence, .. } = self.gateway.limits;
        if timeout(hold, self.progress.notified()).await.is_err() {
            return ApiError::no_engine(hold);
        }
        while timeout(silence, self.progress.notified()).await.is_ok() {}
        ApiError::unavailable(
            "engine_silent",
            format!("The engine has given no token for {silence:?}."),
        )
    }

    fn generated(&self) -> usize {
        self.answer.borrow().transcript.tokens().len()
    }
}
