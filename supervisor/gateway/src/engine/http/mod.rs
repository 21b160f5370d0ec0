//! The adapter for engines that speak OpenAI's HTTP API: vLLM, SGLang, TensorRT-LLM and llama.cpp.
//!
//! An answer is continued by token ids or by text, on the route that the request came by, so that
//! the engine's own parsers still handle reasoning and tool calls.

mod attempt;
mod capabilities;
mod chunk;
mod client;
mod continuation;
mod corruption_detector;
mod dialect;
mod holdback;
mod kv_cache_slots;
mod repetition;
mod reply_stream;
mod resume_method;
mod stall_detector;
#[cfg(test)]
mod tests;
mod token_counter;
mod tokenizer;

use std::time::Duration;

pub use attempt::Attempt;
use axum::body::Bytes;
use axum::http::request::Parts;
use axum::response::Response;
use capabilities::Capabilities;
use client::Client;
use corruption_detector::{CorruptionDetector, record_healthy_answers};
pub use corruption_detector::{Garbage, HealthyAnswers};
pub use dialect::Dialect;
use kv_cache_slots::Slots;
pub use stall_detector::monitor;
use tokenizer::Tokenizer;
use tokio::time::timeout;

use super::{EngineError, Models, Result, Settings};
use crate::api::{Api, Object};

/// The timeout for a connection, and for a request that needs no inference.
const QUERY_TIMEOUT: Duration = Duration::from_secs(5);
/// The timeout for a test request, which needs only a few tokens.
const SAMPLE_TIMEOUT: Duration = Duration::from_mins(2);

/// The connection details and the detected capabilities of one HTTP engine.
pub struct Adapter {
    client: Client,
    dialect: Dialect,
    model: String,
    pub supports: Capabilities,
    pub corruption: CorruptionDetector,
    probe_timeout: Duration,
    slots: Slots,
}

impl Adapter {
    /// Checks that the engine generates a token, which `/health` does not prove, and detects its
    /// capabilities. If there are no `healthy_answers` yet, this engine's are recorded.
    pub async fn connect(
        settings: &Settings,
        dialect: Dialect,
        address: &str,
        healthy_answers: HealthyAnswers,
    ) -> Result<(Self, Models)> {
        let client = Client::new(address)?;
        let models =
            Models::listed_in(&within(QUERY_TIMEOUT, client.get_json("/v1/models")).await?)
                .ok_or_else(|| EngineError::Unavailable("it lists no model".into()))?;
        let slots = match dialect {
            Dialect::LlamaCpp => Slots::discover(&client, settings.run).await,
            _ => Slots::default(),
        };
        let model = models.name_for("").to_owned();
        let supports = Capabilities::default();
        let corruption = CorruptionDetector::new(healthy_answers, settings.hang);
        let probe_timeout = settings.busy;
        let mut adapter =
            Self { client, dialect, model, supports, corruption, probe_timeout, slots };
        adapter.probe().await?;
        adapter.supports = capabilities::detect(&adapter).await?;
        if adapter.corruption.healthy_answers.is_empty() {
            adapter.corruption.healthy_answers = record_healthy_answers(&adapter).await;
        }
        Ok((adapter, models))
    }

    /// Gives a new engine the contexts that an earlier one saved.
    pub async fn restore_cache(&self) {
        self.slots.restore(&self.client, self.probe_timeout).await;
    }

    /// Asks for one token.
    pub async fn probe(&self) -> Result<()> {
        let request =
            self.probe_request(Object::default().with("prompt", "1 2").with("max_tokens", 1));
        let reply = self.client.post_json(Api::Completions.path(), &request);
        let reply = within(self.probe_timeout, reply).await?;
        match reply["choices"][0]["finish_reason"].as_str() {
            Some("length" | "stop") => Ok(()),
            _ => Err(EngineError::Failed(format!("it gave no token: {:.300}", reply.to_string()))),
        }
    }

    pub async fn forward(&self, head: &Parts, body: Bytes) -> Result<Response> {
        let path = head.uri.path_and_query().map_or("/", |path| path.as_str());
        self.client.send(head.method.clone(), path, head.headers.clone(), body).await
    }

    /// Fills in the model and the cache slot of a request that the gateway makes for itself.
    fn probe_request(&self, mut request: Object) -> Object {
        self.slots.mark_probe(&mut request);
        request.with("model", &self.model)
    }

    fn sample_timeout(&self) -> Duration {
        SAMPLE_TIMEOUT.min(self.probe_timeout)
    }

    fn tokenizer<'a>(&'a self, model: &'a str) -> Tokenizer<'a> {
        Tokenizer { client: &self.client, model }
    }
}

async fn within<T>(limit: Duration, work: impl Future<Output = Result<T>>) -> Result<T> {
    let silent = |_| EngineError::Unavailable(format!("it gave no reply within {limit:?}"));
    timeout(limit, work).await.map_err(silent)?
}
