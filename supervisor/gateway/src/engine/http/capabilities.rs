//! Detects whether an engine and its model can continue an answer, and by which methods.
//!
//! An engine that cannot continue does not say so, but starts a new answer. So the engine is asked
//! to begin an answer, and is then handed that beginning back. If it really continues, its prompt
//! has grown by just those tokens.

use futures_util::future::try_join;
use serde_json::json;

use super::reply_stream::Reply;
use super::resume_method::{Resume, THINK_START, TextForm, set_thinking};
use super::tokenizer::align;
use super::{Adapter, Dialect, within};
use crate::api::Object;
use crate::engine::Result;
use crate::transcript::Choice;

/// The most tokens that are read of a test request's answer.
const MAX_TOKENS: u32 = 32;

/// The methods by which an engine and its model continue an answer.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Capabilities {
    /// Whether a chat can be continued by token ids.
    pub chat_ids: bool,
    /// Whether a completion can be continued by token ids.
    pub completion_ids: bool,
    /// The form in which a chat can be continued by text, if there is one.
    pub chat_text: Option<TextForm>,
    /// Whether the model's answer began with reasoning.
    pub reasons: bool,
}

impl Capabilities {
    /// A warning for the operator, if chats must be held back and so do not stream.
    pub fn warning(self) -> Option<&'static str> {
        match self.chat_text {
            _ if self.chat_ids => None,
            None => Some(
                "the engine cannot continue a chat with this model, so the gateway holds each \
                 answer back until it is whole",
            ),
            Some(form) if self.reasons && !form.keeps_reasoning() => Some(
                "the engine cannot continue after this model's reasoning, so the gateway holds an \
                 answer that has reasoning back until it is whole",
            ),
            Some(_) => None,
        }
    }
}

/// The start of an answer.
struct Sample {
    prompt_tokens: u32,
    prompt_ids: Vec<u32>,
    /// The answer as it stood after each of its first chunks that held more than white space.
    steps: Vec<Choice>,
}

impl Sample {
    fn is_reasoning_at(&self, step: usize) -> Option<bool> {
        self.steps.get(step).map(|so_far| so_far.text.trim().is_empty())
    }
}

pub async fn detect(adapter: &Adapter) -> Result<Capabilities> {
    let has_ids = matches!(adapter.dialect, Dialect::Vllm | Dialect::Sglang);
    let completion = async {
        let request = Object::default().with("prompt", "1, 2, 3,");
        let trial = if has_ids { Trial::begin(adapter, request, true).await? } else { None };
        match trial {
            Some(trial) => trial.continues_by_ids().await,
            None => Ok(false),
        }
    };
    let (supports, completion_ids) = try_join(detect_for_chats(adapter), completion).await?;
    Ok(Capabilities { completion_ids, ..supports })
}

async fn detect_for_chats(adapter: &Adapter) -> Result<Capabilities> {
    // SGLang gives no ids in the stream of a chat.
    let has_ids = adapter.dialect == Dialect::Vllm;
    let Some(trial) = Trial::begin(adapter, chat(true), has_ids).await? else {
        return Ok(Capabilities::default());
    };
    let reasons = trial.start.is_reasoning_at(0) == Some(true);
    let text = async {
        match adapter.dialect {
            Dialect::Vllm | Dialect::Trtllm => trial.template().await,
            Dialect::LlamaCpp => trial.verbatim(TextForm::Verbatim).await,
            Dialect::Sglang if !reasons => trial.verbatim(TextForm::Appended).await,
            Dialect::Sglang => match trial.tagged().await? {
                Some(form) => Ok(Some(form)),
                None => appended_without_reasoning(adapter).await,
            },
        }
    };
    let (chat_ids, chat_text) = try_join(trial.continues_by_ids(), text).await?;
    Ok(Capabilities { chat_ids, chat_text, reasons, completion_ids: false })
}

/// Tests appending with reasoning turned off, for a model whose reasoning tags are unknown.
async fn appended_without_reasoning(adapter: &Adapter) -> Result<Option<TextForm>> {
    match Trial::begin(adapter, chat(false), false).await? {
        Some(it) if it.start.is_reasoning_at(0) == Some(false) => {
            it.verbatim(TextForm::Appended).await
        }
        _ => Ok(None),
    }
}

fn chat(thinks: bool) -> Object {
    let messages = json!([{"role": "user", "content": "Count to 20."}]);
    let mut chat = Object::default().with("messages", messages);
    set_thinking(&mut chat, thinks);
    chat
}

/// A test request, and how the engine began to answer it.
struct Trial<'a> {
    adapter: &'a Adapter,
    request: Object,
    start: Sample,
}

impl<'a> Trial<'a> {
    async fn begin(adapter: &'a Adapter, request: Object, ids: bool) -> Result<Option<Self>> {
        let start =
            sample(adapter, request.clone().with("return_token_ids", ids.then_some(true)), 2);
        Ok(start.await?.map(|start| Self { adapter, request, start }))
    }

    async fn continues_by_ids(&self) -> Result<bool> {
        let (Some(so_far), [_, ..]) = (self.start.steps.first(), &*self.start.prompt_ids) else {
            return Ok(false);
        };
        let aligned = align(self.adapter.tokenizer(&self.adapter.model), so_far).await;
        let Some(answer) = unless_declined(self.adapter, aligned).await?.flatten() else {
            return Ok(false);
        };
        let given = answer.len() as u32;
        let method = Resume::Ids { prompt: self.start.prompt_ids.as_slice().into(), answer };
        Ok(self.growth(&method).await? == Some(given))
    }

    /// Tests whether text is continued as it is. The count may be off by one token, since text may
    /// be tokenized differently than it was generated.
    async fn verbatim(&self, form: TextForm) -> Result<Option<TextForm>> {
        let given = self.start.steps.first().map_or(0, |so_far| so_far.tokens);
        let growth = self.growth(&Resume::Text(form)).await?;
        Ok(growth.filter(|growth| (1..=given + 1).contains(growth)).map(|_| form))
    }

    async fn tagged(&self) -> Result<Option<TextForm>> {
        let Some(so_far) = self.start.steps.first() else { return Ok(None) };
        for opening in [THINK_START, ""] {
            let method = Resume::Text(TextForm::Tagged { opening });
            if self.growth(&method).await? == Some(so_far.tokens) {
                let closed = Choice { text: "\n\n1".into(), ..so_far.clone() };
                let rest = self.resume(&method, &closed, 1).await?;
                let is_text = rest.is_some_and(|rest| rest.is_reasoning_at(0) == Some(false));
                return Ok(is_text.then_some(TextForm::Tagged { opening }));
            }
        }
        Ok(None)
    }

    /// Tests whether the chat template leaves a last message open, by comparing the lengths of
    /// prompts.
    async fn template(&self) -> Result<Option<TextForm>> {
        const THOUGHT_WORDS: usize = 40;
        let method = Resume::Text(TextForm::Template { keeps_reasoning: true });
        let plain = Choice { text: "1".into(), ..Choice::default() };
        let reasoned = Choice { reasoning: ["so"; THOUGHT_WORDS].join(" "), ..plain.clone() };
        let mut closed = self.request.clone();
        method.extend(&mut closed, &plain, self.adapter.dialect);
        closed.remove("continue_final_message");
        closed.set("chat_template_kwargs", self.request.raw("chat_template_kwargs"));

        let (open, closed, reasoned) = tokio::try_join!(
            self.resume(&method, &plain, 0),
            sample(self.adapter, closed, 0),
            self.resume(&method, &reasoned, 0),
        )?;
        let Some(open) = open.map(|it| it.prompt_tokens) else { return Ok(None) };
        let is_open = open <= self.start.prompt_tokens.saturating_add(1)
            || closed.is_some_and(|closed| open < closed.prompt_tokens);
        let keeps_reasoning = reasoned
            .is_some_and(|it| it.prompt_tokens.saturating_sub(open) >= THOUGHT_WORDS as u32 / 2);
        Ok(is_open.then_some(TextForm::Template { keeps_reasoning }))
    }

    /// By how many tokens the prompt grows when the answer's first step is handed back. `None` if
    /// what follows is then taken for text where it was reasoning, or the reverse.
    async fn growth(&self, method: &Resume) -> Result<Option<u32>> {
        let Some(so_far) = self.start.steps.first() else { return Ok(None) };
        let Some(rest) = self.resume(method, so_far, 1).await? else { return Ok(None) };
        let is_alike = (self.start.is_reasoning_at(1))
            .is_none_or(|was_reasoning| rest.is_reasoning_at(0) == Some(was_reasoning));
        Ok(rest.prompt_tokens.checked_sub(self.start.prompt_tokens).filter(|_| is_alike))
    }

    async fn resume(
        &self,
        method: &Resume,
        so_far: &Choice,
        steps: usize,
    ) -> Result<Option<Sample>> {
        let mut request = self.request.clone();
        method.extend(&mut request, so_far, self.adapter.dialect);
        sample(self.adapter, request, steps).await
    }
}

/// Reads the first `steps` chunks of an answer that have text. `None` if the engine declines, or
/// counts no tokens.
async fn sample(adapter: &Adapter, request: Object, steps: usize) -> Result<Option<Sample>> {
    let max_tokens = if steps == 0 { 1 } else { MAX_TOKENS };
    let mut request = adapter.probe_request(request).with("max_tokens", max_tokens);
    request.set("temperature", 0);
    adapter.dialect.adapt(&mut request);
    let read = async {
        let is_chat = request.raw("messages").is_some();
        let mut reply = Reply::open(&adapter.client, is_chat, request.to_bytes().into()).await?;
        let (mut so_far, mut seen) = (Choice::default(), Vec::new());
        while (seen.len() < steps || reply.counts.prompt.is_none())
            && let Some(delta) = reply.next().await?
        {
            so_far.reasoning += &delta.reasoning;
            so_far.text += &delta.text;
            so_far.ids.extend(&delta.ids);
            so_far.tokens = reply.counts.generated;
            if !(delta.reasoning.trim().is_empty() && delta.text.trim().is_empty()) {
                seen.push(so_far.clone());
            }
            if so_far.tokens > MAX_TOKENS || seen.len() > MAX_TOKENS as usize {
                break;
            }
        }
        let Reply { counts, prompt_ids, .. } = reply;
        Ok(counts.prompt.map(|prompt_tokens| Sample { prompt_tokens, prompt_ids, steps: seen }))
    };
    let outcome = within(adapter.sample_timeout(), read).await;
    Ok(unless_declined(adapter, outcome).await?.flatten())
}

/// Turns an error into `None` if the engine is still healthy. Otherwise the error says nothing of
/// the engine's capabilities, and detection fails.
async fn unless_declined<T>(adapter: &Adapter, outcome: Result<T>) -> Result<Option<T>> {
    if let Err(error) = &outcome {
        adapter.probe().await?;
        tracing::info!("the engine declined a test of continuing an answer: {error}");
    }
    Ok(outcome.ok())
}
