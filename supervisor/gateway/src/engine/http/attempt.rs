//! One attempt at a choice on an HTTP engine: sends the request for its rest, and records the
//! reply.

use std::convert::identity;
use std::mem::take;
use std::sync::Arc;

use axum::body::Bytes;
use axum::http::StatusCode;
use tokio::sync::OwnedSemaphorePermit;

use super::Adapter;
use super::chunk::Counts;
use super::continuation::{AllowedMethods, Continuation};
use super::holdback::{HoldRules, Holdback};
use super::repetition::Repetition;
use super::reply_stream::Reply;
use super::resume_method::{Resume, THINK_END};
use super::token_counter::TokenCounter;
use super::tokenizer::align;
use crate::answer_writer::AnswerWriter;
use crate::api::{ApiError, Request};
use crate::engine::{Engine, EngineError, Result};
use crate::transcript::{Choice, Reason};

/// The fewest tokens without visible output that are taken for a dropped tool call. Fewer may be
/// only the answer's closing tags.
const MIN_CALL_TOKENS: usize = 8;
/// Phrases by which engines say that `max_tokens`, and not the prompt, overflows the context.
const LIMIT_TOO_HIGH: [&str; 4] =
    ["tokens for the completion", "output tokens and", "is too large", "fewer output tokens"];

/// What an attempt works on.
pub struct Attempt<'a> {
    pub adapter: &'a Adapter,
    pub engine: &'a Engine,
    pub request: &'a Arc<Request>,
    pub writer: &'a AnswerWriter,
    pub choice: usize,
}

/// A continuation that is ready to be sent.
struct Prepared {
    body: Bytes,
    tokens_left: Option<u32>,
    rules: HoldRules,
}

impl Attempt<'_> {
    pub async fn run(&self) -> Result<()> {
        let so_far = Arc::new(self.writer.choice(self.choice));
        let method = self.choose_method(&so_far).await?;
        let Prepared { body, tokens_left, rules } =
            self.prepare(&so_far, &method, identity).await?;
        let (mut holdback, mut counter) =
            (Holdback::new(rules), TokenCounter::new(self.choice, &so_far, &method));
        let mut repetition = Repetition::default();
        let (reason, counts) = if tokens_left == Some(0) {
            (Some(Reason::Length), Counts::default())
        } else {
            let mut reply = self.open(body, &so_far, &method).await?;
            drop((so_far, method));
            self.writer.mark_accepted(self.model());
            let ending =
                self.follow(&mut reply, &mut holdback, &mut counter, &mut repetition, tokens_left);
            let reason = ending.await?;
            self.adapter.slots.note_use();
            (reason, reply.counts)
        };
        let Some(reason) = reason else { return Err(self.give_way(&repetition).await) };
        self.vet_ending(&mut repetition, reason).await;
        if reason == Reason::Stop {
            self.recover_malformed_call(&mut holdback).await?;
        }
        self.writer.record(counter.count(holdback.finish(reason, &counts), &counts));
        Ok(())
    }

    /// Records the reply as it comes, all but its last piece, and says why it ended. `None` if
    /// it must be broken off to make room for a check of the engine.
    async fn follow(
        &self,
        reply: &mut Reply,
        holdback: &mut Holdback,
        counter: &mut TokenCounter,
        repetition: &mut Repetition,
        tokens_left: Option<u32>,
    ) -> Result<Option<Reason>> {
        let limit = tokens_left.unwrap_or(u32::MAX);
        let mut before = reply.counts;
        while let Some(delta) = reply.next().await? {
            if !counter.is_continued(&reply.counts) {
                return Err(cannot_continue());
            }
            if !reply.prompt_ids.is_empty() {
                self.keep_prompt_ids(take(&mut reply.prompt_ids), counter);
            }
            if !delta.is_empty() || reply.counts.is_ahead_of(&before) {
                self.engine.activity.note_progress();
            }
            if reply.is_past(limit) || !self.writer.has_room_for(delta.size()) {
                reply.counts = before;
                return Ok(Some(Reason::Length));
            }
            repetition.add(&delta, reply.counts.generated.saturating_sub(before.generated));
            self.adapter.corruption.observe(repetition);
            before = reply.counts;
            self.writer.note_tokens(self.engine.epoch, self.choice, counter.tokens(&reply.counts));
            holdback.add(delta);
            if holdback.has_met_stop() {
                return Ok(Some(Reason::Stop));
            }
            // Output that arrives with the finish reason stays in the last piece. Otherwise a
            // restart could continue the answer past its end.
            if let Some(piece) = reply.reason.is_none().then(|| holdback.release()).flatten() {
                self.writer.record(counter.count(piece, &reply.counts));
            }
            if reply.reason.is_none() && self.must_give_way(repetition) {
                return Ok(None);
            }
        }
        let broken_off = || EngineError::failed("it ended the stream before the answer");
        reply.ending().map(Some).ok_or_else(broken_off)
    }

    /// Whether the answer must leave the engine for a while. Endless answers may fill all of a
    /// corrupt engine's places, and the check that would prove it would then never be run.
    fn must_give_way(&self, repetition: &Repetition) -> bool {
        repetition.current.as_ref().is_some_and(|it| self.adapter.corruption.is_blocked_by(it))
            && self.writer.may_interrupt(self.choice)
    }

    /// Waits for the check, and returns an error after which the answer is continued.
    async fn give_way(&self, repetition: &Repetition) -> EngineError {
        if let Some(repeated) = &repetition.current {
            self.adapter.corruption.cleared_or_overdue(repeated).await;
        }
        EngineError::Unavailable("the answer made room for a check of the engine".into())
    }

    /// Keeps an answer that ends in repetition open until the engine has been checked, so that
    /// garbage is not handed over as a finished answer.
    async fn vet_ending(&self, repetition: &mut Repetition, reason: Reason) {
        let corruption = &self.adapter.corruption;
        match repetition.finish().cloned() {
            Some(repeated) => {
                corruption.observe(repetition);
                corruption.cleared_or_overdue(&repeated).await;
            }
            None if reason == Reason::Stop => corruption.note_service(),
            None => {}
        }
    }

    /// The most exact method that can continue from what the client has.
    async fn choose_method(&self, so_far: &Choice) -> Result<Resume> {
        let (choice, dialect, supports) =
            (self.choice, self.adapter.dialect, self.adapter.supports);
        let read = move |request: &Request| AllowedMethods::of(request, choice, dialect, supports);
        let (allowed, _) = self.writer.run_exclusive(self.request, read).await?;
        let has_begun = !(so_far.reasoning.is_empty() && so_far.text.is_empty());
        if allowed.ids && !has_begun {
            return Ok(Resume::by_ids_from_the_start());
        }
        if allowed.ids
            && let Some(answer) = align(self.adapter.tokenizer(self.model()), so_far).await?
        {
            return Ok(Resume::Ids { prompt: self.prompt_ids().await?, answer });
        }
        match allowed.text.filter(|form| form.can_continue(so_far)) {
            Some(form) => Ok(Resume::Text(form)),
            None if has_begun => Err(cannot_continue()),
            None => Ok(Resume::Regenerate),
        }
    }

    /// The token ids of the prompt. They are not in the journal, so a restarted gateway asks the
    /// engine for them again.
    async fn prompt_ids(&self) -> Result<Arc<[u32]>> {
        let kept = self.writer.prompt_ids(self.choice / self.request.choices_per_prompt);
        if let Some(ids) = kept.get() {
            return Ok(ids.clone());
        }
        let (nothing, method) = (Arc::default(), Resume::by_ids_from_the_start());
        let prepared = self.prepare(&nothing, &method, identity).await?;
        let mut reply = self.open(prepared.body, &nothing, &method).await?;
        while reply.prompt_ids.is_empty() {
            let chunk = reply.next().await?;
            chunk.ok_or_else(|| EngineError::failed("it gave no ids of the prompt"))?;
        }
        Ok(kept.get_or_init(|| reply.prompt_ids.into()).clone())
    }

    fn keep_prompt_ids(&self, ids: Vec<u32>, counter: &TokenCounter) {
        if counter.is_from_the_start() {
            let prompt = self.choice / self.request.choices_per_prompt;
            self.writer.prompt_ids(prompt).get_or_init(|| ids.into());
        }
    }

    /// Builds the request's body. `limit` maps the tokens that are left to the `max_tokens` that is
    /// sent.
    async fn prepare(
        &self,
        so_far: &Arc<Choice>,
        method: &Resume,
        limit: fn(Option<u32>) -> Option<u32>,
    ) -> Result<Prepared> {
        let (choice, dialect) = (self.choice, self.adapter.dialect);
        let (so_far, method, model) = (so_far.clone(), method.clone(), self.model().to_owned());
        let write = move |request: &Request| {
            let Continuation { outgoing, tokens_left, rules } =
                Continuation::of(request, choice, &so_far, dialect, &method)?;
            let outgoing = outgoing.with("model", model).with("max_tokens", limit(tokens_left));
            Ok((outgoing.to_bytes(), tokens_left, rules))
        };
        let ((json, tokens_left, rules), _turn) =
            self.writer.run_exclusive(self.request, write).await?;
        Ok(Prepared { body: Bytes::from_owner(UnsentBody { json, _turn }), tokens_left, rules })
    }

    /// Sends the request. Agents ask for more tokens than a context holds, which vLLM and SGLang
    /// refuse. Such a chat is sent again with no limit, and [`Self::follow`] enforces the client's.
    async fn open(&self, body: Bytes, so_far: &Arc<Choice>, method: &Resume) -> Result<Reply> {
        let (client, is_chat) = (&self.adapter.client, self.request.is_chat());
        match Reply::open(client, is_chat, body).await {
            Err(EngineError::Refused(refusal))
                if is_chat && is_limit_too_high(&refusal.to_string()) =>
            {
                Reply::open(client, is_chat, self.prepare(so_far, method, |_| None).await?.body)
                    .await
            }
            outcome => outcome,
        }
    }

    /// Turns a malformed tool call into text. vLLM does that itself in a whole reply, but drops the
    /// call from a stream.
    async fn recover_malformed_call(&self, holdback: &mut Holdback) -> Result<()> {
        if let Some((_end_of_turn, lost)) = holdback.unexplained_ids().split_last()
            && lost.len() >= MIN_CALL_TOKENS
            && self.request.body.raw("tools").is_some()
        {
            let text = self.adapter.tokenizer(self.model()).decode(lost).await?;
            holdback.add_text(text.rsplit(THINK_END).next().unwrap_or_default());
        }
        Ok(())
    }

    fn model(&self) -> &str {
        self.engine.models.name_for(&self.request.model)
    }
}

/// A request's body. Its permit keeps the next choice from making a copy until this one has been
/// sent.
struct UnsentBody {
    json: Vec<u8>,
    _turn: OwnedSemaphorePermit,
}

impl AsRef<[u8]> for UnsentBody {
    fn as_ref(&self) -> &[u8] {
        &self.json
    }
}

fn is_limit_too_high(refusal: &str) -> bool {
    LIMIT_TOO_HIGH.iter().any(|words| refusal.contains(words))
}

fn cannot_continue() -> EngineError {
    let message =
        "The engine was restarted and cannot continue this answer. Ask again with a new key.";
    ApiError::new(StatusCode::UNPROCESSABLE_ENTITY, "cannot_continue", message).into()
}
