//! One client's stream of server-sent events, read from a transcript at the client's own pace.
//!
//! A transcript always gives the same events, so a count of events is a position that stays valid
//! after a restart of the gateway. Keep-alives are sent as events, since clients ignore comments,
//! but they have no number. A keep-alive may need a content block to be opened before the answer
//! starts. That shifts the later events, so their ids record that it happened.

use std::convert::Infallible;
use std::fmt::Write;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use axum::body::Body;
use axum::http::{HeaderMap, header};
use axum::response::{IntoResponse, Response};
use futures_util::stream;
use tokio::sync::watch;
use tokio::time::timeout;

use crate::Gateway;
use crate::admission::Permit;
use crate::answer_registry::Answer;
use crate::api::{ApiError, Encoder, Event, Result};
use crate::transcript::{Cursor, Transcript};

/// A client that is behind catches up in writes of about this size.
const BATCH_BYTES: usize = 32 * 1024;

/// The suffix of an event's id if its stream opened a block early.
const OPENED_EARLY: &str = "+";

/// A parsed `Last-Event-ID` header: an answer, and the client's position in its events.
#[derive(Clone, Copy)]
pub struct LastEventId<'a> {
    pub answer: &'a str,
    numbering: Numbering,
}

impl<'a> LastEventId<'a> {
    pub fn from_headers(headers: &'a HeaderMap) -> Result<Option<Self>> {
        let Some(value) = headers.get("last-event-id") else { return Ok(None) };
        let parts = value.to_str().ok().and_then(|value| value.split_once(':'));
        let last_event = parts.and_then(|(answer, place)| {
            let marked = place.strip_suffix(OPENED_EARLY);
            let skipped = marked.unwrap_or(place).parse().ok()?;
            let numbering = Numbering { events: 0, skipped, has_opened_early: marked.is_some() };
            Some(Self { answer, numbering })
        });
        last_event.map(Some).ok_or_else(|| {
            ApiError::invalid("Last-Event-ID must be the `id` of an event, as it was sent.")
        })
    }
}

/// The body of one streamed reply.
pub struct ClientStream {
    gateway: Arc<Gateway>,
    answer: watch::Receiver<Answer>,
    encoder: Box<dyn Encoder>,
    cursor: Cursor,
    numbering: Numbering,
    stage: Stage,
    _permit: Permit,
}

/// Gives events their ids, and leaves out those that the client has.
#[derive(Clone, Copy, Default)]
struct Numbering {
    /// How many events the stream has produced, skipped ones included.
    events: usize,
    /// How many events the client had before it reconnected.
    skipped: usize,
    has_opened_early: bool,
}

#[derive(PartialEq)]
enum Stage {
    Opening,
    Following,
    Done,
}

impl ClientStream {
    pub fn new(
        gateway: Arc<Gateway>,
        answer: watch::Receiver<Answer>,
        encoder: Box<dyn Encoder>,
        last_event: Option<LastEventId>,
        _permit: Permit,
    ) -> Self {
        let numbering = last_event.map_or_else(Numbering::default, |it| it.numbering);
        let (cursor, stage) = (Cursor::default(), Stage::Opening);
        Self { gateway, answer, encoder, cursor, numbering, stage, _permit }
    }

    /// The next text to send: a batch of events that the journal has, or a keep-alive.
    async fn next(&mut self) -> Option<String> {
        let Ok(batch) = timeout(self.gateway.limits.keep_alive, self.wait_for_batch()).await else {
            return Some(self.keep_alive());
        };
        self.gateway.journal.flushed().await;
        batch
    }

    fn keep_alive(&mut self) -> String {
        let (answer, mut out) = (self.answer.borrow(), String::new());
        let opening = self.encoder.open_early();
        self.numbering.has_opened_early |= !opening.is_empty();
        self.numbering.write(&mut out, opening, &answer.transcript);
        format!("{out}{}\n", self.encoder.keep_alive(&answer.transcript.head))
    }

    async fn wait_for_batch(&mut self) -> Option<String> {
        loop {
            match self.batch() {
                batch if !batch.is_empty() => return Some(batch),
                _ if self.stage == Stage::Done => return None,
                _ => self.answer.changed().await.ok()?,
            }
        }
    }

    /// The events that can be sent now, up to about [`BATCH_BYTES`]. Empty if there are none.
    fn batch(&mut self) -> String {
        let answer = self.answer.borrow_and_update();
        let (transcript, mut out) = (&answer.transcript, String::new());
        while self.stage != Stage::Done && out.len() < BATCH_BYTES {
            let events = if self.stage == Stage::Opening {
                self.stage = Stage::Following;
                let mut events = self.encoder.begin(&transcript.head);
                if self.numbering.has_opened_early {
                    events.extend(self.encoder.open_early());
                }
                events
            } else if let Some(piece) = transcript.next(&mut self.cursor) {
                answer.has_been_read.store(true, Relaxed);
                self.encoder.piece(&transcript.head, piece)
            } else if transcript.is_finished() {
                self.stage = Stage::Done;
                self.encoder.end(transcript)
            } else if let Some(failure) = &answer.failure {
                // The error event has no id, since a client that reconnects may get the rest after
                // all.
                self.stage = Stage::Done;
                return format!("{out}{}\n", self.encoder.failure(&transcript.head, failure));
            } else {
                break;
            };
            self.numbering.write(&mut out, events, transcript);
        }
        out
    }
}

impl Numbering {
    fn write(&mut self, out: &mut String, events: Vec<Event>, transcript: &Transcript) {
        for event in events {
            self.events += 1;
            if self.events <= self.skipped {
                continue;
            }
            let _ = write!(out, "{event}");
            // An answer has no journal entry before its first piece, so an earlier id could not be
            // resumed from.
            if transcript.has_begun() && !event.is_done() {
                let mark = if self.has_opened_early { OPENED_EARLY } else { "" };
                let _ = writeln!(out, "id: {}:{}{mark}", transcript.head.id, self.events);
            }
            out.push('\n');
        }
    }
}

impl IntoResponse for ClientStream {
    fn into_response(self) -> Response {
        let batches = stream::unfold(self, async |mut client| {
            Some((Ok::<_, Infallible>(client.next().await?), client))
        });
        let headers = [
            (header::CONTENT_TYPE.as_str(), "text/event-stream"),
            (header::CACHE_CONTROL.as_str(), "no-cache"),
            ("x-accel-buffering", "no"),
        ];
        (headers, Body::from_stream(batches)).into_response()
    }
}
