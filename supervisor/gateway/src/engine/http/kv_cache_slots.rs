//! Carries llama.cpp's KV cache from one epoch or run to the next, a file for each slot.
//!
//! The server reads and writes the files, in the folder of its `--slot-save-path`. It saves a slot
//! only between requests. Nothing depends on this: a context that is not restored is computed again.

use std::convert::Infallible;
use std::future::pending;
use std::time::Duration;

use futures_util::future::join_all;
use serde_json::{Value, json};
use tokio::sync::watch;
use tokio::task::spawn_blocking;
use tokio::time::sleep;

use super::client::Client;
use super::{QUERY_TIMEOUT, within};
use crate::api::Object;
use crate::engine::Result;

/// The seed of every probe. A slot whose last request had it holds no context worth saving.
const PROBE_SEED: u32 = 0x7269_6e67;
/// How many times a save's duration to pause after it, since saving stops the whole server.
const PAUSE_PER_SAVE_TIME: f64 = 10.0;
const MIN_PAUSE: Duration = Duration::from_millis(250);

/// The slots of a llama.cpp server. Other engines have none.
#[derive(Default)]
pub struct Slots {
    /// What the files' names hold to tell this model's contexts from another's: its identity, or
    /// else the run's number.
    key: String,
    count: usize,
    /// Whether the server is fresh. If only the gateway was restarted, the server holds newer
    /// contexts than the files do.
    are_unused: bool,
    uses: watch::Sender<()>,
}

impl Slots {
    pub async fn discover(client: &Client, run: u64) -> Self {
        let slots = within(QUERY_TIMEOUT, client.get_json("/slots")).await.unwrap_or_default();
        let slots = slots.as_array().map_or(&[][..], Vec::as_slice);
        if slots.is_empty() {
            return Self::default();
        }
        let are_unused = slots.iter().all(|slot| last_request(slot).is_none());
        let key = model_identity(client).await.unwrap_or_else(|| run.to_string());
        Self { key, count: slots.len(), are_unused, ..Self::default() }
    }

    /// Keeps probes to one slot, so that they push no other context out.
    pub fn mark_probe(&self, request: &mut Object) {
        if let Some(last) = self.count.checked_sub(1) {
            request.set("id_slot", last);
            request.set("seed", PROBE_SEED);
        }
    }

    pub fn note_use(&self) {
        self.uses.send_replace(());
    }

    pub async fn restore(&self, client: &Client, limit: Duration) {
        for slot in (0..self.count).filter(|_| self.are_unused) {
            if let Ok(done) = within(limit, self.post(client, slot, "restore")).await {
                tracing::info!("restored {} tokens of context to slot {slot}", done["n_restored"]);
            }
        }
    }

    pub async fn keep_saved(&self, client: &Client) -> Infallible {
        join_all((0..self.count).map(|slot| self.keep_one_saved(client, slot))).await;
        pending().await
    }

    /// Saves a slot after each use. It sets no timeout, since a save queues behind the slot's
    /// request, and it is cancelled with the epoch.
    async fn keep_one_saved(&self, client: &Client, slot: usize) {
        let (mut uses, mut saved, mut has_warned) = (self.uses.subscribe(), None, false);
        while uses.changed().await.is_ok() {
            let slots = client.get_json("/slots").await.unwrap_or_default();
            let mut pause = MIN_PAUSE;
            if let request @ Some(_) = last_request(&slots[slot])
                && request != saved
            {
                match self.post(client, slot, "save").await {
                    Ok(done) => {
                        saved = request;
                        tracing::info!(
                            "saved {} tokens of context from slot {slot}",
                            done["n_saved"]
                        );
                        let seconds = done["timings"]["save_ms"].as_f64().unwrap_or(0.0) / 1e3;
                        let share = seconds * PAUSE_PER_SAVE_TIME * self.count as f64;
                        pause = pause.max(Duration::try_from_secs_f64(share).unwrap_or(pause));
                    }
                    Err(_) if has_warned => {}
                    Err(error) => {
                        has_warned = true;
                        tracing::warn!("slot {slot} will not outlive a restart: {error}");
                    }
                }
            }
            sleep(pause).await;
        }
    }

    async fn post(&self, client: &Client, slot: usize, action: &str) -> Result<Value> {
        let file = json!({"filename": format!("ringkeeper-{}-{slot}.kv", self.key)});
        client.post_json(&format!("/slots/{slot}?action={action}"), &file).await
    }
}

/// A hash of what a saved context depends on. The server would restore another model's context
/// without complaint, if it had the same shape. `None` unless the model's file can be found.
async fn model_identity(client: &Client) -> Option<String> {
    let get = async |path| within(QUERY_TIMEOUT, client.get_json(path)).await.ok();
    let (properties, adapters) = (get("/props").await?, get("/lora-adapters").await?);
    // A relative path starts at the server's folder, which is not ours.
    let path = properties["model_path"].as_str().filter(|it| it.starts_with('/'))?;
    let owned = path.to_owned();
    let file = spawn_blocking(|| std::fs::metadata(owned)).await.ok()?.ok()?;
    let context_size = &properties["default_generation_settings"]["n_ctx"];
    let facts = json!([path, file.len(), file.modified().ok()?, adapters, context_size]);
    Some(blake3::hash(facts.to_string().as_bytes()).to_hex()[..16].into())
}

/// The number of the last request that a slot had, unless that was a probe.
fn last_request(slot: &Value) -> Option<u64> {
    slot["id_task"].as_u64().filter(|_| slot["params"]["seed"] != PROBE_SEED)
}
