//! Turns a transcript into a completion, whole or in chunks.

use serde_json::{Value, json};

use super::Dialect;
use crate::answers::Answer;
use crate::transcript::{Reason, Transcript};

pub fn model(name: &str, created: u64) -> Value {
    json!({"id": name, "object": "model", "created": created, "owned_by": "ringkeeper"})
}

pub fn completion(dialect: Dialect, transcript: &Transcript) -> Value {
    let (text, reason) = (transcript.text(), transcript.finish().map(|finish| finish.reason));
    let (object, choice) = match dialect {
        Dialect::Chat => {
            let message = json!({"role": "assistant", "content": text, "refusal": null});
            ("chat.completion", choice("message", message, reason))
        }
        Dialect::Text => ("text_completion", choice("text", text.into(), reason)),
    };
    let mut completion = envelope(object, transcript, Some(choice));
    completion["usage"] = usage(transcript);
    completion
}

/// One client's place in a stream.
pub struct Chunks {
    dialect: Dialect,
    include_usage: bool,
    next: Next,
}

#[derive(Clone, Copy, PartialEq)]
enum Next {
    Role,
    Token(usize),
    Usage,
    Done,
    Nothing,
}

impl Chunks {
    pub fn new(dialect: Dialect, include_usage: bool) -> Self {
        let next = match dialect {
            Dialect::Chat => Next::Role,
            Dialect::Text => Next::Token(0),
        };
        Self { dialect, include_usage, next }
    }

    pub fn is_done(&self) -> bool {
        self.next == Next::Nothing
    }

    /// The data of the next event; `None` if there is none for now.
    pub fn next(&mut self, answer: &Answer) -> Option<String> {
        let transcript = &answer.transcript;
        let (data, next) = match self.next {
            Next::Role => {
                let delta = json!({"role": "assistant", "content": "", "refusal": null});
                (self.chunk(transcript, Some(choice("delta", delta, None))), Next::Token(0))
            }
            Next::Token(index) => self.token(answer, index)?,
            Next::Usage => {
                let mut chunk = self.chunk(transcript, None);
                chunk["usage"] = usage(transcript);
                (chunk, Next::Done)
            }
            Next::Done => {
                self.next = Next::Nothing;
                return Some("[DONE]".into());
            }
            Next::Nothing => return None,
        };
        self.next = next;
        Some(data.to_string())
    }

    /// The first text from token `index` on, or else how the answer ended.
    fn token(&self, answer: &Answer, index: usize) -> Option<(Value, Next)> {
        let transcript = &answer.transcript;
        let mut texts = (index..).map_while(|index| Some((index, transcript.text_of(index)?)));
        if let Some((index, text)) = texts.find(|(_, text)| !text.is_empty()) {
            return Some((
                self.chunk(transcript, Some(self.delta(text, None))),
                Next::Token(index + 1),
            ));
        }
        if let Some(finish) = transcript.finish() {
            let next = if self.include_usage { Next::Usage } else { Next::Done };
            return Some((self.chunk(transcript, Some(self.delta("", Some(finish.reason)))), next));
        }
        // No `[DONE]` follows, so that no client takes the answer for whole.
        Some((answer.failure.as_ref()?.body(), Next::Nothing))
    }

    fn delta(&self, text: &str, reason: Option<Reason>) -> Value {
        match self.dialect {
            Dialect::Chat if text.is_empty() => choice("delta", json!({}), reason),
            Dialect::Chat => choice("delta", json!({"content": text}), reason),
            Dialect::Text => choice("text", text.into(), reason),
        }
    }

    fn chunk(&self, transcript: &Transcript, choice: Option<Value>) -> Value {
        let object = match self.dialect {
            Dialect::Chat => "chat.completion.chunk",
            Dialect::Text => "text_completion",
        };
        let mut chunk = envelope(object, transcript, choice);
        if self.include_usage {
            chunk["usage"] = Value::Null;
        }
        chunk
    }
}

fn envelope(object: &str, transcript: &Transcript, choice: Option<Value>) -> Value {
    let head = &transcript.head;
    json!({
        "id": head.id,
        "object": object,
        "created": head.created,
        "model": head.model,
        "choices": choice.as_slice(),
    })
}

fn choice(field: &str, content: Value, reason: Option<Reason>) -> Value {
    json!({"index": 0, field: content, "logprobs": null, "finish_reason": reason})
}

fn usage(transcript: &Transcript) -> Value {
    let Some(finish) = transcript.finish() else { return Value::Null };
    let (prompt, completion) = (finish.prompt_tokens as usize, transcript.tokens().len());
    json!({
        "prompt_tokens": prompt,
        "completion_tokens": completion,
        "total_tokens": prompt + completion,
        "prompt_tokens_details": {"cached_tokens": prompt.min(finish.cached_tokens as usize)},
    })
}
