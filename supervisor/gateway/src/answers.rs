//! Finds a request its answer: one that is being generated, one in the journal, or a new one.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use axum::http::StatusCode;
use tokio::sync::watch;

use crate::journal::Name;
use crate::openai::{ApiError, Ask, unix_seconds};
use crate::transcript::{Head, Transcript};
use crate::{Gateway, generation};

/// A generation writes it, and its clients watch it.
pub struct Answer {
    pub transcript: Transcript,
    /// Why the transcript will not be finished.
    pub failure: Option<ApiError>,
}

impl Answer {
    /// Whether an engine has taken the request.
    pub fn is_taken(&self) -> bool {
        !self.transcript.head.model.is_empty()
    }

    pub fn has_ended(&self) -> bool {
        self.failure.is_some() || self.transcript.finish().is_some()
    }
}

/// The answers that are being generated.
#[derive(Default)]
pub struct Answers(Mutex<HashMap<Name, watch::Sender<Answer>>>);

impl Answers {
    fn open(&self) -> MutexGuard<'_, HashMap<Name, watch::Sender<Answer>>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// The answer is generated for as long as anyone holds a receiver of it.
pub fn watch(
    gateway: &Arc<Gateway>,
    ask: Ask,
    key: Option<&[u8]>,
) -> Result<watch::Receiver<Answer>, ApiError> {
    let head = new_head(&ask)?;
    let name = key.map_or_else(|| Name::of_id(&head.id), Name::of_key);
    let mut open = gateway.answers.open();
    if let Some(answer) = open.get(&name) {
        require_same_request(&answer.borrow().transcript.head, &head)?;
        return Ok(answer.subscribe());
    }

    let recalled = gateway.journal.recall(&name, Transcript::read);
    let transcript =
        match recalled.map_err(|error| ApiError::internal("read the journal", error))? {
            Some(earlier) => require_same_request(&earlier.head, &head).map(|()| earlier)?,
            None => Transcript::new(head),
        };
    let (answer, watcher) = watch::channel(Answer { transcript, failure: None });
    if !watcher.borrow().has_ended() {
        gateway.journal.hold(&name);
        open.insert(name.clone(), answer.clone());
        tokio::spawn(generate(gateway.clone(), name, ask, answer));
    }
    Ok(watcher)
}

async fn generate(gateway: Arc<Gateway>, name: Name, ask: Ask, answer: watch::Sender<Answer>) {
    let generation = generation::run(&gateway, &name, ask.generation, &answer);
    tokio::select! {
        () = answer.closed() => {}
        outcome = gateway.unless_closing(generation) => {
            answer.send_modify(|answer| answer.failure = outcome.err());
        }
    }
    gateway.journal.close(&name);
    gateway.answers.open().remove(&name);
}

fn new_head(ask: &Ask) -> Result<Head, ApiError> {
    let random =
        || getrandom::u64().map_err(|error| ApiError::internal("draw a random number", error));
    Ok(Head {
        id: format!("{}-{:016x}{:016x}", ask.dialect.id_prefix(), random()?, random()?),
        created: unix_seconds(),
        fingerprint: ask.fingerprint(),
        seed: ask.seed.map_or_else(random, Ok)?,
        model: String::new(),
    })
}

fn require_same_request(earlier: &Head, now: &Head) -> Result<(), ApiError> {
    if earlier.fingerprint == now.fingerprint {
        return Ok(());
    }
    let message = "This Idempotency-Key was used for a different request. Use a new key for each.";
    Err(ApiError::new(StatusCode::UNPROCESSABLE_ENTITY, "idempotency_key_reused", message))
}
