//! Finds the answer for a request: one that is being generated, one in the journal, or a new one.

use std::collections::HashMap;
use std::fmt::Display;
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use axum::http::StatusCode;
use tokio::sync::watch;

use crate::answer_writer::AnswerWriter;
use crate::api::{ApiError, Request, Result, unix_seconds};
use crate::journal::{EntryName, Journal};
use crate::transcript::{Head, Transcript, VERSION};
use crate::{Gateway, generation};

/// The state of one answer. Its generation writes it, and its clients watch it.
pub struct Answer {
    pub transcript: Transcript,
    /// Whether an engine has accepted the request.
    pub is_accepted: bool,
    /// Whether a stream may have been sent a piece of the transcript.
    pub has_been_read: AtomicBool,
    /// Why the transcript will not be finished.
    pub failure: Option<ApiError>,
}

impl Answer {
    pub fn has_ended(&self) -> bool {
        self.failure.is_some() || self.transcript.is_finished()
    }
}

/// How a request identifies its answer.
pub enum Lookup<'a> {
    /// The request names no earlier answer.
    New,
    /// The answer with this idempotency key, which is started if it does not exist.
    Key(EntryName),
    /// The answer with this id, of which the client has read a part.
    Id(&'a str),
}

/// The answers that are being generated.
#[derive(Default)]
pub struct AnswerRegistry(Mutex<HashMap<EntryName, watch::Sender<Answer>>>);

impl AnswerRegistry {
    pub fn count(&self) -> usize {
        self.open().len()
    }

    fn open(&self) -> MutexGuard<'_, HashMap<EntryName, watch::Sender<Answer>>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// The valid part of a journal entry, and its length in bytes.
type LoadedEntry = (Transcript, usize);

/// Finds or starts a request's answer. Generation goes on for as long as anyone holds a receiver.
pub async fn subscribe(
    gateway: &Arc<Gateway>,
    mut request: Request,
    fingerprint: String,
    lookup: Lookup<'_>,
) -> Result<watch::Receiver<Answer>> {
    let (name, id) = match lookup {
        Lookup::New => (EntryName::of_number(random()?, random()?), None),
        Lookup::Key(name) => (name, None),
        Lookup::Id(id) => (EntryName::within_id(id).ok_or_else(|| not_found(id))?, Some(id)),
    };
    let require_same = |earlier: &Head| match id {
        Some(id) if earlier.id != id => Err(not_found(id)),
        _ if earlier.fingerprint == fingerprint || request.has_older_translation(earlier) => Ok(()),
        _ => Err(different_request()),
    };
    // The journal is read without the lock, so another request may open the entry meanwhile. The
    // loop ends once the entry's revision is still the one that was read.
    let (mut loaded, mut read_at) = (None, None);
    let mut open = loop {
        let revision = {
            let open = gateway.answers.open();
            if let Some(answer) = open.get(&name) {
                require_same(&answer.borrow().transcript.head)?;
                return Ok(answer.subscribe());
            }
            match gateway.journal.revision(&name) {
                revision if revision == read_at => break open,
                revision => revision,
            }
        };
        let entry = name.clone();
        loaded = gateway.read_journal(move |it| load_entry(&it.journal, &entry)).await?;
        read_at = revision;
    };

    let (transcript, valid_bytes) = match (loaded, id) {
        (Some(earlier), _) => require_same(&earlier.0.head).map(|()| earlier)?,
        (None, Some(id)) => return Err(not_found(id)),
        (None, None) => (Transcript::new(new_head(&mut request, &name, fingerprint)?), 0),
    };
    let is_accepted = transcript.has_begun();
    let has_been_read = transcript.has_begun().into();
    let (answer, watcher) =
        watch::channel(Answer { transcript, is_accepted, has_been_read, failure: None });
    if !watcher.borrow().has_ended() {
        gateway.journal.open_entry(&name, valid_bytes);
        open.insert(name.clone(), answer.clone());
        tokio::spawn(generate(request, AnswerWriter::new(gateway.clone(), name, answer)));
    }
    Ok(watcher)
}

/// The finished answer with this id. This blocks for as long as the disk takes.
pub fn finished(journal: &Journal, id: &str) -> Result<Transcript> {
    let name = EntryName::within_id(id).ok_or_else(|| not_found(id))?;
    let earlier = load_entry(journal, &name)?.map(|(transcript, _)| transcript);
    earlier.filter(|it| it.head.id == id && it.is_finished()).ok_or_else(|| not_found(id))
}

fn load_entry(journal: &Journal, name: &EntryName) -> Result<Option<LoadedEntry>> {
    let unreadable = |cause: &dyn Display| ApiError::internal("read the journal", cause);
    let entry = journal.read(name).map_err(|error| unreadable(&error))?;
    if Transcript::is_newer(&entry) {
        return Err(unreadable(&"a newer release wrote this entry; use a new key"));
    }
    Ok(Transcript::read(&entry))
}

async fn generate(request: Request, writer: AnswerWriter) {
    let AnswerWriter { gateway, name, answer, .. } = &writer;
    let failure = tokio::select! {
        // Every client has left. Only one that joins at this very moment sees the error.
        () = answer.closed() => Some(ApiError::abandoned()),
        outcome = gateway.unless_closing(generation::run(request, &writer)) => outcome.err(),
    };
    answer.send_modify(|answer| answer.failure = failure);
    gateway.journal.close_entry(name);
    gateway.answers.open().remove(name);
}

fn new_head(request: &mut Request, name: &EntryName, fingerprint: String) -> Result<Head> {
    Ok(Head {
        version: VERSION,
        // The random number tells this answer from an earlier one with the same key.
        id: name.id(request.api.id_prefix(), random()? as u32),
        created: unix_seconds(),
        fingerprint,
        seed: request.seed.map_or_else(random, Ok)?,
        model: request.model.clone(),
        choices: request.choices,
        conversation: request.conversation.take(),
    })
}

fn random() -> Result<u64> {
    getrandom::u64().map_err(|error| ApiError::internal("draw a random number", error))
}

fn not_found(id: &str) -> ApiError {
    let message = format!(
        "The journal has no answer {id:.100}: it has expired, or was never stored here. \
         Send the whole request anew."
    );
    ApiError::new(StatusCode::NOT_FOUND, "answer_not_found", message)
}

fn different_request() -> ApiError {
    let message = "This Idempotency-Key or Last-Event-ID belongs to a different request. \
                   Repeat that request exactly, or use a new key.";
    ApiError::new(StatusCode::UNPROCESSABLE_ENTITY, "idempotency_key_reused", message)
}
