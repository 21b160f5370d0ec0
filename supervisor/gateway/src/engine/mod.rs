//! The engine of one epoch, whichever protocol it speaks.

mod activity;
mod grpc;
mod http;
mod models;

use std::future::pending;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

pub use activity::{Activity, WorkGuard};
pub use http::{Garbage, HealthyAnswers};
pub use models::Models;
use ringkeeper_core::spec;
use ringkeeper_proto::gateway::Stall;

use crate::answer_writer::AnswerWriter;
use crate::api::{ApiError, Request};

/// OpenAI's default `max_tokens` for `/v1/completions`. A chat has no default.
const TEXT_MAX_TOKENS: u32 = 16;

/// The settings that all engines of a run share.
pub struct Settings {
    pub run: u64,
    pub kind: spec::Engine,
    /// How long an engine may have work and show no sign of doing it.
    pub hang: Duration,
    /// How long an engine may show no progress when its work cannot be observed.
    pub busy: Duration,
}

/// An engine that has shown that it answers requests.
pub struct Engine {
    pub epoch: u64,
    pub models: Models,
    pub activity: Activity,
    /// Set before the engine is withdrawn, if that is because it is corrupt.
    pub garbage: OnceLock<Garbage>,
    protocol: Protocol,
}

enum Protocol {
    Grpc(grpc::Adapter),
    Http(http::Adapter),
}

/// A result whose error is an engine's, unless another is named.
type Result<T, E = EngineError> = std::result::Result<T, E>;

/// Why an attempt ended before its answer did.
#[derive(Debug, thiserror::Error)]
pub enum EngineError {
    /// The request is at fault, and asking again is no use.
    #[error(transparent)]
    Refused(#[from] ApiError),
    /// The engine did not take the request.
    #[error("{0}")]
    Unavailable(String),
    /// The engine has too many requests, and asks the client to come back later.
    #[error("{0}")]
    Overloaded(String),
    #[error("{0}")]
    Failed(String),
}

impl EngineError {
    fn failed(cause: impl ToString) -> Self {
        Self::Failed(cause.to_string())
    }
}

/// Refuses a request that this kind of engine is known not to support, without calling one.
pub fn check(kind: spec::Engine, request: &Request) -> Result<(), ApiError> {
    if kind == spec::Engine::Ringkeeper { grpc::generation(request, 0).map(drop) } else { Ok(()) }
}

impl Engine {
    /// Succeeds once the engine at `address` can answer requests.
    pub async fn connect(
        settings: &Settings,
        epoch: u64,
        address: &str,
        healthy_answers: HealthyAnswers,
    ) -> Result<Self> {
        let (protocol, models) = match http::Dialect::of(settings.kind) {
            None => grpc::Adapter::connect(epoch, address)
                .await
                .map(|(it, m)| (Protocol::Grpc(it), m))?,
            Some(dialect) => {
                let (adapter, models) =
                    http::Adapter::connect(settings, dialect, address, healthy_answers).await?;
                (Protocol::Http(adapter), models)
            }
        };
        Ok(Self {
            epoch,
            models,
            activity: Activity::default(),
            garbage: OnceLock::new(),
            protocol,
        })
    }

    /// Asks the engine for the rest of one choice, and records the output as it comes.
    pub async fn attempt(
        &self,
        request: &Arc<Request>,
        writer: &AnswerWriter,
        choice: usize,
    ) -> Result<()> {
        match &self.protocol {
            Protocol::Grpc(adapter) => adapter.attempt(self, request, writer, choice).await,
            Protocol::Http(adapter) => {
                http::Attempt { adapter, engine: self, request, writer, choice }.run().await
            }
        }
    }

    /// Whether the engine answers a probe. The built-in engine reports its own failures, so it is
    /// not probed.
    pub async fn is_healthy(&self) -> bool {
        match self.http() {
            Some(adapter) => adapter.probe().await.is_ok(),
            None => true,
        }
    }

    /// Watches an HTTP engine for a hang, keeps its cache saved, and returns if it turns out to be
    /// corrupt. The built-in engine is watched through its ranks and saves its own cache.
    pub async fn monitor(&self, settings: &Settings, report: impl Fn(Option<Stall>)) -> Garbage {
        let Some(adapter) = self.http() else { return pending().await };
        tokio::select! {
            never = http::monitor(adapter, self, settings, report) => match never {},
            garbage = adapter.corruption.watch(adapter, &self.activity) => garbage,
        }
    }

    pub fn http(&self) -> Option<&http::Adapter> {
        match &self.protocol {
            Protocol::Grpc(_) => None,
            Protocol::Http(adapter) => Some(adapter),
        }
    }
}
