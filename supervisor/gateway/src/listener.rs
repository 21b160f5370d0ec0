//! One client's stream of server-sent events, read from a transcript at the client's own pace.
//!
//! A transcript always gives the same events, so their count is a place that outlives the gateway.
//! Keep-alives are events too, since clients do not count comments, but they have no number.

use std::convert::Infallible;
use std::fmt::Write;
use std::time::Duration;

use axum::body::Body;
use axum::http::{HeaderMap, header};
use axum::response::{IntoResponse, Response};
use futures_util::stream;
use serde_json::Value;
use tokio::sync::watch;
use tokio::time::timeout;

use crate::admission::Ticket;
use crate::answers::Answer;
use crate::api::{ApiError, Encoder};
use crate::transcript::Cursor;

/// A client that is behind catches up in writes of about this size.
const BATCH_BYTES: usize = 32 * 1024;

/// What `Last-Event-ID` says.
#[derive(Clone, Copy)]
pub struct Bookmark<'a> {
    pub answer: &'a str,
    pub events: usize,
}

impl<'a> Bookmark<'a> {
    pub fn among(headers: &'a HeaderMap) -> Result<Option<Self>, ApiError> {
        let Some(value) = headers.get("last-event-id") else { return Ok(None) };
        let parts = value.to_str().ok().and_then(|value| value.split_once(':'));
        let bookmark = parts.and_then(|(answer, n)| Some(Self { answer, events: n.parse().ok()? }));
        bookmark.map(Some).ok_or_else(|| {
            ApiError::invalid("Last-Event-ID must be the `id` of an event, as it was sent.")
        })
    }
}

pub struct Listener {
    answer: watch::Receiver<Answer>,
    encoder: Box<dyn Encoder>,
    keep_alive: Duration,
    cursor: Cursor,
    /// How many events there have been, and how many of them the client had before it came.
    events: usize,
    known: usize,
    stage: Stage,
    _ticket: Ticket,
}

#[derive(PartialEq)]
enum Stage {
    Opening,
    Following,
    Over,
}

impl Listener {
    pub fn new(
        answer: watch::Receiver<Answer>,
        encoder: Box<dyn Encoder>,
        bookmark: Option<Bookmark>,
        keep_alive: Duration,
        _ticket: Ticket,
    ) -> Self {
        let (cursor, known) = (Cursor::default(), bookmark.map_or(0, |it| it.events));
        Self {
            answer,
            encoder,
            keep_alive,
            cursor,
            events: 0,
            known,
            stage: Stage::Opening,
            _ticket,
        }
    }

    async fn next(&mut self) -> Option<String> {
        let keep_alive = self.keep_alive;
        timeout(keep_alive, self.await_news()).await.unwrap_or_else(|_| {
            let mut out = String::new();
            write_event(&mut out, &self.encoder.keep_alive(&self.answer.borrow().transcript.head));
            Some(out + "\n")
        })
    }

    async fn await_news(&mut self) -> Option<String> {
        loop {
            match self.news() {
                news if !news.is_empty() => return Some(news),
                _ if self.stage == Stage::Over => return None,
                _ => self.answer.changed().await.ok()?,
            }
        }
    }

    fn news(&mut self) -> String {
        let answer = self.answer.borrow_and_update();
        let (transcript, mut out) = (&answer.transcript, String::new());
        while self.stage != Stage::Over && out.len() < BATCH_BYTES {
            let events = if self.stage == Stage::Opening {
                self.stage = Stage::Following;
                self.encoder.begin(&transcript.head)
            } else if let Some(piece) = transcript.next(&mut self.cursor) {
                self.encoder.piece(&transcript.head, piece)
            } else if transcript.is_finished() {
                self.stage = Stage::Over;
                self.encoder.end(transcript)
            } else if let Some(failure) = &answer.failure {
                // It has no number, since a client that comes back may get the rest after all.
                self.stage = Stage::Over;
                write_event(&mut out, &self.encoder.failure(&transcript.head, failure));
                return out + "\n";
            } else {
                break;
            };
            for event in events {
                self.events += 1;
                if self.events <= self.known {
                    continue;
                }
                write_event(&mut out, &event);
                // Until then the journal has nothing to come back to.
                if transcript.has_begun() && !event.is_string() {
                    let _ = writeln!(out, "id: {}:{}", transcript.head.id, self.events);
                }
                out.push('\n');
            }
        }
        out
    }
}

impl IntoResponse for Listener {
    fn into_response(self) -> Response {
        let batches = stream::unfold(self, async |mut listener| {
            Some((Ok::<_, Infallible>(listener.next().await?), listener))
        });
        let headers = [
            (header::CONTENT_TYPE.as_str(), "text/event-stream"),
            (header::CACHE_CONTROL.as_str(), "no-cache"),
            ("x-accel-buffering", "no"),
        ];
        (headers, Body::from_stream(batches)).into_response()
    }
}

/// An event is named after its `type`, if it has one. A string stands for itself.
fn write_event(out: &mut String, event: &Value) {
    let _ = match (event.as_str(), event["type"].as_str()) {
        (Some(word), _) => writeln!(out, "data: {word}"),
        (None, Some(name)) => writeln!(out, "event: {name}\ndata: {event}"),
        (None, None) => writeln!(out, "data: {event}"),
    };
}
