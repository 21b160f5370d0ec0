//! Holds an engine's output back until generation could be continued after it.
//!
//! What is held when an engine ends is dropped, and generated again. No client has seen it, so
//! nothing is lost or repeated, even if the next engine says something else.

use std::mem::take;

use serde::de::IgnoredAny;

use super::chunk::{CallFragment, Delta};
use crate::transcript::{Call, Piece, Reason, join_logprobs};

#[derive(Default)]
pub struct Rules {
    /// The answer cannot be continued at all.
    pub holds_all: bool,
    /// It can be continued only from text that is more than white space, and has none yet.
    pub needs_text: bool,
    /// The engine was given the reasoning as closed. Its parser may not know, and call text that.
    pub is_past_reasoning: bool,
    /// White space that the client has, but the engine was not given and may say again.
    pub sent_already: String,
    pub stops: Vec<String>,
    /// The engine was not told of the stop strings.
    pub ends_at_stop: bool,
}

pub struct Gate {
    rules: Rules,
    held: Piece,
    /// The engine's index for each held call.
    call_indexes: Vec<Option<usize>>,
    stop: Option<String>,
}

impl Gate {
    pub fn new(rules: Rules) -> Self {
        Self { rules, held: Piece::default(), call_indexes: Vec::new(), stop: None }
    }

    pub fn add(&mut self, mut delta: Delta) {
        if self.rules.is_past_reasoning {
            delta.text.insert_str(0, &take(&mut delta.reasoning));
        }
        self.held.reasoning += &delta.reasoning;
        self.add_text(&delta.text);
        join_logprobs(&mut self.held.logprobs, delta.logprobs);
        delta.calls.into_iter().for_each(|fragment| self.add_to_call(fragment));
    }

    /// The stop string that has ended the answer, if the gate had to find it.
    pub fn stop(&self) -> Option<&str> {
        self.stop.as_deref()
    }

    /// As much as may go now.
    pub fn release(&mut self) -> Option<Piece> {
        if self.rules.holds_all || !self.held.calls.is_empty() {
            return None;
        }
        let safe = self.held.text.len() - self.possible_stop();
        let text = &self.held.text[..safe];
        let is_enough = match self.rules.needs_text {
            true => !text.trim().is_empty(),
            false => !text.is_empty() || !self.held.reasoning.is_empty(),
        };
        is_enough.then(|| {
            self.rules.needs_text = false;
            let text = self.held.text.split_off(safe);
            std::mem::replace(&mut self.held, Piece { text, ..Piece::default() })
        })
    }

    /// All the rest, and the reason as the client should see it.
    pub fn finish(mut self, reason: Reason) -> (Piece, Reason) {
        if reason != Reason::Stop {
            let is_whole =
                |call: &Call| serde_json::from_str::<IgnoredAny>(&call.arguments).is_ok();
            self.held.calls.retain(is_whole);
        }
        for call in self.held.calls.iter_mut().filter(|call| call.arguments.is_empty()) {
            call.arguments = "{}".into();
        }
        let has_calls = reason == Reason::Stop && !self.held.calls.is_empty();
        (self.held, if has_calls { Reason::ToolCalls } else { reason })
    }

    fn add_text(&mut self, text: &str) {
        let again = self.rules.sent_already.chars().zip(text.chars()).take_while(|(a, b)| a == b);
        let again: usize = again.map(|(same, _)| same.len_utf8()).sum();
        let sent = &mut self.rules.sent_already;
        sent.drain(..if again < text.len() { sent.len() } else { again });

        let from = self.held.text.len() - self.possible_stop();
        self.held.text += &text[again..];
        let stops = self.rules.stops.iter().filter(|_| self.rules.ends_at_stop);
        let found = stops.filter_map(|stop| Some((self.held.text[from..].find(stop)?, stop))).min();
        if let Some((at, stop)) = found {
            self.held.text.truncate(from + at);
            self.stop = Some(stop.clone());
        }
    }

    /// How many bytes at the end of the text may be the start of a stop string.
    fn possible_stop(&self) -> usize {
        let starts =
            self.rules.stops.iter().flat_map(|it| it.char_indices().map(|(n, _)| &it[..n]));
        starts.filter(|start| self.held.text.ends_with(start)).map(str::len).max().unwrap_or(0)
    }

    fn add_to_call(&mut self, CallFragment { index, id, function }: CallFragment) {
        let id = id.filter(|id| !id.is_empty());
        let is_new = index.is_none() && id.is_some();
        let known = self.call_indexes.iter().rposition(|known| *known == index).filter(|_| !is_new);
        let position = known.unwrap_or_else(|| {
            self.call_indexes.push(index);
            let id = format!("call_{:016x}", getrandom::u64().unwrap_or_default());
            self.held.calls.push(Call { id, ..Call::default() });
            self.held.calls.len() - 1
        });
        let call = &mut self.held.calls[position];
        if let Some(id) = id {
            call.id = id;
        }
        call.name += &function.name.filter(|name| *name != call.name).unwrap_or_default();
        call.arguments += &function.arguments.unwrap_or_default();
    }
}
