//! Engines that speak OpenAI's API: vLLM, SGLang, TensorRT-LLM and llama.cpp.
//!
//! They are continued by text, through the very route that the request came by, so that the
//! engine's own template and its parsers of reasoning and tool calls stay in charge.

mod attempt;
mod chunk;
mod client;
mod continuation;
mod family;
mod gate;
mod slots;
#[cfg(test)]
mod tests;
mod watch;

use std::convert::Infallible;
use std::time::Duration;

use axum::body::Bytes;
use axum::http::request::Parts;
use axum::response::Response;
use client::Client;
pub use family::Family;
use ringkeeper_proto::gateway::Stall;
use serde_json::json;
use slots::Slots;
use tokio::time::timeout;

use super::{Engine, Models, Setback, Setup};
use crate::api::Api;

/// For a question that needs no computing.
const GLANCE: Duration = Duration::from_secs(5);

pub struct Link {
    client: Client,
    family: Family,
    model: String,
    /// Whether a prefill can be told from a hang.
    shows_prefill: bool,
    probe_within: Duration,
    slots: Slots,
}

impl Link {
    /// `/health` proves little: an engine is ready when a token has come out of it.
    pub async fn greet(
        setup: &Setup,
        family: Family,
        address: &str,
    ) -> Result<(Self, Models), Setback> {
        let client = Client::new(address);
        let models = Models::listed_in(&within(GLANCE, client.get_json("/v1/models")).await?)
            .ok_or_else(|| Setback::Unavailable("it lists no model".into()))?;
        let slots = match family {
            Family::LlamaCpp => Slots::survey(&client, setup.run).await,
            _ => Slots::default(),
        };
        let model = models.name_for("").to_owned();
        let mut link =
            Self { client, family, model, shows_prefill: true, probe_within: setup.busy, slots };
        link.probe().await?;
        link.slots.restore(&link.client, setup.busy).await;
        if family != Family::LlamaCpp && link.progress().await.is_none() {
            link.shows_prefill = false;
            tracing::warn!(
                "the engine's /metrics shows no progress, so a hang cannot be told from a long \
                 prefill before timeouts.busy has passed. {}",
                family.metrics_advice()
            );
        }
        Ok((link, models))
    }

    /// Asks for one token.
    pub async fn probe(&self) -> Result<(), Setback> {
        let mut request = json!({"model": self.model, "prompt": "1 2", "max_tokens": 1});
        self.slots.mark_probe(&mut request);
        let reply = self.client.post_json(Api::Completions.path(), &request);
        let reply = within(self.probe_within, reply).await?;
        match reply["choices"][0]["finish_reason"].as_str() {
            Some("length" | "stop") => Ok(()),
            _ => Err(Setback::Failed(format!("it gave no token: {:.300}", reply.to_string()))),
        }
    }

    pub async fn tend(
        &self,
        engine: &Engine,
        setup: &Setup,
        report: impl Fn(Option<Stall>),
    ) -> Infallible {
        tokio::select! {
            never = watch::run(self, engine, setup, report) => never,
            never = self.slots.keep_saved(&self.client) => never,
        }
    }

    pub async fn forward(&self, head: &Parts, body: Bytes) -> Result<Response, Setback> {
        let path = head.uri.path_and_query().map_or("/", |path| path.as_str());
        self.client.send(head.method.clone(), path, head.headers.clone(), body).await
    }

    /// A text that changes while the engine works. `None` if it has no such metrics, or is silent.
    async fn progress(&self) -> Option<String> {
        self.family.progress_in(&within(GLANCE, self.client.get_text("/metrics")).await.ok()?)
    }
}

async fn within<T>(
    limit: Duration,
    work: impl Future<Output = Result<T, Setback>>,
) -> Result<T, Setback> {
    let silent = |_| Setback::Unavailable(format!("it gave no reply within {limit:?}"));
    timeout(limit, work).await.map_err(silent)?
}
