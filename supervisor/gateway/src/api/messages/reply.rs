//! Turns a transcript into a message, whole or in events.

use serde_json::{Value, json};

use crate::api::{ApiError, Encoder};
use crate::transcript::{Call, Head, Piece, Reason, Transcript};

#[derive(Default)]
pub struct Events {
    /// How many blocks have been started.
    blocks: usize,
    /// The type of the last, while it can still grow.
    open: Option<Value>,
    events: Vec<Value>,
}

impl Events {
    /// Adds to the open block if that is like `empty`, or else starts a new one.
    fn add(&mut self, empty: Value, delta: Value) {
        if self.open.as_ref() != Some(&empty["type"]) {
            self.close();
            self.open = Some(empty["type"].clone());
            self.events.push(
                json!({"type": "content_block_start", "index": self.blocks, "content_block": empty}),
            );
            self.blocks += 1;
        }
        let index = self.blocks - 1;
        self.events.push(json!({"type": "content_block_delta", "index": index, "delta": delta}));
    }

    fn close(&mut self) {
        if self.open.take().is_some() {
            self.events.push(json!({"type": "content_block_stop", "index": self.blocks - 1}));
        }
    }
}

impl Encoder for Events {
    fn begin(&mut self, head: &Head) -> Vec<Value> {
        vec![json!({"type": "message_start", "message": empty_message(head)})]
    }

    fn piece(&mut self, _: &Head, piece: Piece) -> Vec<Value> {
        if !piece.reasoning.is_empty() {
            self.add(thinking(""), json!({"type": "thinking_delta", "thinking": piece.reasoning}));
        }
        if !piece.text.is_empty() {
            self.add(text(""), json!({"type": "text_delta", "text": piece.text}));
        }
        for call in &piece.calls {
            let delta =
                json!({"type": "input_json_delta", "partial_json": input(call).to_string()});
            self.add(tool_use(call, json!({})), delta);
            self.close();
        }
        std::mem::take(&mut self.events)
    }

    fn end(&mut self, transcript: &Transcript) -> Vec<Value> {
        self.close();
        let (reason, stop) = ending(transcript);
        let delta = json!({"stop_reason": reason, "stop_sequence": stop});
        self.events
            .push(json!({"type": "message_delta", "delta": delta, "usage": usage(transcript)}));
        self.events.push(json!({"type": "message_stop"}));
        std::mem::take(&mut self.events)
    }

    fn keep_alive(&self, _: &Head) -> Value {
        json!({"type": "ping"})
    }

    fn failure(&mut self, _: &Head, error: &ApiError) -> Value {
        error.anthropic_body()
    }

    fn whole(&mut self, transcript: &Transcript) -> Value {
        let choice = &transcript.choices()[0];
        let thought = (!choice.reasoning.is_empty()).then(|| thinking(&choice.reasoning));
        let said = (!choice.text.is_empty()).then(|| text(&choice.text));
        let calls = choice.calls.iter().map(|call| tool_use(call, input(call)));
        let (reason, stop) = ending(transcript);
        let mut message = empty_message(&transcript.head);
        message["content"] = thought.into_iter().chain(said).chain(calls).collect();
        message["stop_reason"] = reason.into();
        message["stop_sequence"] = stop.into();
        message["usage"] = usage(transcript);
        message
    }
}

fn empty_message(head: &Head) -> Value {
    json!({
        "id": head.id, "type": "message", "role": "assistant", "model": head.model, "content": [],
        "stop_reason": null, "stop_sequence": null,
        "usage": {"input_tokens": 0, "output_tokens": 0},
    })
}

fn thinking(thought: &str) -> Value {
    json!({"type": "thinking", "thinking": thought, "signature": ""})
}

fn text(text: &str) -> Value {
    json!({"type": "text", "text": text})
}

fn tool_use(call: &Call, input: Value) -> Value {
    json!({"type": "tool_use", "id": call.id, "name": call.name, "input": input})
}

/// This API has no room for arguments that are not an object.
fn input(call: &Call) -> Value {
    serde_json::from_str(&call.arguments).ok().filter(Value::is_object).unwrap_or_else(|| json!({}))
}

fn ending(transcript: &Transcript) -> (&'static str, Option<&str>) {
    let Some(finish) = &transcript.choices()[0].finish else { return ("end_turn", None) };
    let reason = match finish.reason {
        Reason::Stop if finish.stop.is_some() => "stop_sequence",
        Reason::Stop => "end_turn",
        Reason::Length => "max_tokens",
        Reason::ToolCalls => "tool_use",
        Reason::ContentFilter => "refusal",
    };
    (reason, finish.stop.as_deref())
}

/// Here, cached tokens are not among the input tokens.
fn usage(transcript: &Transcript) -> Value {
    let usage = transcript.usage(1);
    json!({
        "input_tokens": usage.prompt - usage.cached,
        "cache_read_input_tokens": usage.cached,
        "output_tokens": usage.completion,
    })
}
