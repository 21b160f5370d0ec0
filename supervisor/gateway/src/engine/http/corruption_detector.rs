//! Detects an HTTP engine that lives and answers everything with garbage.
//!
//! What clients are answered proves nothing, since any number of them may ask for repetition. It
//! only prompts a check, in which the gateway asks questions of its own. The engine is corrupt if it
//! repeats itself on every question that it answered without repetition while it was healthy. An
//! answer that is merely different passes, because greedy output varies between batches and starts.

use std::collections::BTreeMap;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use futures_util::future::join_all;
use tokio::sync::watch;
use tokio::time::{Instant, sleep, timeout};

use super::repetition::{Loop, Repetition, WINDOW_TOKENS};
use super::reply_stream::Reply;
use super::{Adapter, within};
use crate::api::Object;
use crate::engine::{Activity, EngineError, Result};
use crate::transcript::Choice;

/// The questions. Each is shorter than a block of a prefix cache, so it is computed every time.
const PROMPTS: [&str; 3] =
    ["1, 2, 3,", "The days of the week are Monday,", "Once upon a time, there was"];
/// The fewest healthy answers on which a verdict may rest. A weak model may tip into repetition on
/// one question by chance.
const MIN_HEALTHY_ANSWERS: usize = 2;
/// The least time from one check to the next, however many answers repeat themselves.
const CHECK_INTERVAL: Duration = Duration::from_secs(1);
/// The longest that the end of an answer waits for a check, and a check for a place in the engine.
const MAX_PATIENCE: Duration = Duration::from_secs(5);
/// How many tokens an answer must have repeated before it is asked to make room for a check.
const LONG_LOOP_TOKENS: u32 = 256;

/// What the engine answered to each question while it was healthy. It is empty if the engine has
/// always repeated itself, as one with random weights does, and then every check passes.
pub type HealthyAnswers = BTreeMap<String, String>;

/// The checks of one engine's output.
pub struct CorruptionDetector {
    pub healthy_answers: HealthyAnswers,
    patience: Duration,
    checks: watch::Sender<Checks>,
    has_served: AtomicBool,
}

#[derive(Default)]
struct Checks {
    /// When the newest reason for a check arose.
    requested_at: Option<Instant>,
    /// When the last check that passed began.
    passed_at: Option<Instant>,
    /// When the newest stretch of a client's answer without repetition began.
    varied_at: Option<Instant>,
    /// Since when a check has been waiting for a token.
    waiting_since: Option<Instant>,
}

/// The proof that an engine is corrupt.
#[derive(Clone)]
pub struct Garbage {
    pub noticed_at: Instant,
    pub evidence: Vec<String>,
    /// Whether the engine had given a client anything else before.
    pub has_served: bool,
    loops: Vec<Loop>,
}

impl Garbage {
    /// Whether what a choice has so far ends in garbage.
    pub fn is_in(&self, choice: &Choice) -> bool {
        let last = if choice.text.is_empty() { &choice.reasoning } else { &choice.text };
        self.loops.iter().any(|it| it.may_end(last))
    }
}

impl CorruptionDetector {
    pub fn new(healthy_answers: HealthyAnswers, hang: Duration) -> Self {
        let (checks, has_served) = Default::default();
        let patience = MAX_PATIENCE.min(hang / 2);
        Self { healthy_answers, patience, checks, has_served }
    }

    pub fn request_check(&self) {
        self.checks.send_modify(|it| it.requested_at = Some(Instant::now()));
    }

    /// Takes note of a client's answer so far. One check clears a repetition, however long it is.
    pub(super) fn observe(&self, answer: &Repetition) {
        if answer.varied_at > self.checks.borrow().varied_at {
            self.checks.send_modify(|it| it.varied_at = it.varied_at.max(answer.varied_at));
            self.note_service();
        }
        if let Some(Loop { noticed_at, .. }) = answer.current {
            let at = Some(noticed_at);
            self.checks.send_if_modified(|it| {
                let is_news = at > it.requested_at;
                it.requested_at = it.requested_at.max(at);
                is_news
            });
        }
    }

    /// Records that a client has been given something other than garbage.
    pub(super) fn note_service(&self) {
        self.has_served.store(true, Relaxed);
    }

    /// Whether an answer that may never end seems to hold the place for which a check waits.
    pub(super) fn is_blocked_by(&self, repeated: &Loop) -> bool {
        let checks = self.checks.borrow();
        repeated.tokens >= LONG_LOOP_TOKENS
            && !self.has_cleared(&checks, repeated)
            && checks.waiting_since.is_some_and(|since| since.elapsed() >= self.patience)
    }

    /// Waits until a repetition is known not to be the engine's fault. It gives up if the engine is
    /// too busy for a check.
    pub(super) async fn cleared_or_overdue(&self, repeated: &Loop) {
        let mut checks = self.checks.subscribe();
        let _ = timeout(self.patience, checks.wait_for(|it| self.has_cleared(it, repeated))).await;
    }

    /// Whether the engine has given sound output since, to a check or to any client.
    fn has_cleared(&self, checks: &Checks, repeated: &Loop) -> bool {
        self.healthy_answers.is_empty()
            || checks.passed_at.max(checks.varied_at) >= Some(repeated.noticed_at)
    }

    /// Makes a check whenever one is requested, and returns once one has failed.
    pub async fn watch(&self, adapter: &Adapter, activity: &Activity) -> Garbage {
        let mut checks = self.checks.subscribe();
        loop {
            let _ = checks.wait_for(|it| it.requested_at > it.passed_at).await;
            if let Some(garbage) = self.check(adapter, activity).await {
                return garbage;
            }
            sleep(CHECK_INTERVAL).await;
        }
    }

    /// Asks the questions in turn, until one is answered without repetition.
    pub async fn check(&self, adapter: &Adapter, activity: &Activity) -> Option<Garbage> {
        let (began, mut loops, mut evidence) = (Instant::now(), Vec::new(), Vec::new());
        for (prompt, healthy) in &self.healthy_answers {
            let Some(repeated) = self.ask_until_answered(adapter, activity, prompt).await else {
                break;
            };
            let garbage = repeated.describe();
            evidence.push(format!(
                "after {prompt:?} it repeats {garbage}; while healthy, it said {healthy:?}"
            ));
            loops.push(repeated);
        }
        if loops.len() < self.healthy_answers.len().max(MIN_HEALTHY_ANSWERS) {
            self.checks.send_modify(|it| it.passed_at = Some(began));
            return None;
        }
        let has_served = self.has_served.load(Relaxed);
        Some(Garbage { noticed_at: began, evidence, has_served, loops })
    }

    /// An error is no verdict: other rules deal with an engine that is overloaded, dead or hung.
    async fn ask_until_answered(
        &self,
        adapter: &Adapter,
        activity: &Activity,
        prompt: &str,
    ) -> Option<Loop> {
        self.checks.send_modify(|it| it.waiting_since = Some(Instant::now()));
        let stop_waiting = || self.checks.send_modify(|it| it.waiting_since = None);
        // A request may be queued behind these tokens, so its silence is no stall.
        let on_token = || {
            stop_waiting();
            activity.note_progress();
        };
        loop {
            if let Ok((_, repeated)) = ask(adapter, prompt, on_token).await {
                stop_waiting();
                return repeated;
            }
            sleep(CHECK_INTERVAL).await;
        }
    }
}

/// Asks a new engine the questions, and keeps the answers that do not repeat themselves.
pub async fn record_healthy_answers(adapter: &Adapter) -> HealthyAnswers {
    let record = async |prompt: &str| match ask(adapter, prompt, || ()).await {
        Ok((text, None)) => Some((prompt.to_owned(), format!("{text:.200}"))),
        _ => None,
    };
    let answers: HealthyAnswers =
        join_all(PROMPTS.map(record)).await.into_iter().flatten().collect();
    if answers.len() >= MIN_HEALTHY_ANSWERS {
        return answers;
    }
    tracing::warn!(
        "the engine refuses the gateway's test questions or repeats itself on them, so garbage \
         from it will not be detected"
    );
    HealthyAnswers::new()
}

/// The engine's greedy answer to `prompt`, and the repetition in which that ends.
async fn ask(
    adapter: &Adapter,
    prompt: &str,
    on_token: impl Fn(),
) -> Result<(String, Option<Loop>)> {
    let request = Object::default().with("prompt", prompt).with("temperature", 0);
    let mut request = adapter.probe_request(request).with("max_tokens", WINDOW_TOKENS);
    adapter.dialect.adapt(&mut request);
    let read = async {
        let mut reply = Reply::open(&adapter.client, false, request.to_bytes().into()).await?;
        let (mut text, mut repetition, mut tokens) = (String::new(), Repetition::default(), 0);
        while tokens < WINDOW_TOKENS
            && let Some(delta) = reply.next().await?
        {
            let new = reply.counts.generated.saturating_sub(tokens).max((!delta.is_empty()).into());
            if new > 0 {
                on_token();
            }
            repetition.add(&delta, new);
            (text, tokens) = (text + &delta.text, tokens.saturating_add(new));
        }
        match tokens > 0 || reply.reason.is_some() {
            true => Ok((text, repetition.finish().cloned())),
            false => Err(EngineError::failed("it gave no token")),
        }
    };
    within(adapter.sample_timeout(), read).await
}

#[cfg(test)]
mod tests {
    use super::super::chunk::Delta;
    use super::*;

    #[test]
    fn a_loop_need_not_make_room_while_another_answer_is_sound() {
        let healthy = [("1, 2,".into(), "3".into())].into();
        let detector = CorruptionDetector::new(healthy, Duration::ZERO);
        let answer = |text: &str| {
            let mut answer = Repetition::default();
            answer.add(&Delta { text: text.into(), ..Delta::default() }, LONG_LOOP_TOKENS);
            detector.observe(&answer);
            answer.current
        };
        answer("It was the best of times");
        let repeated = answer(&"!".repeat(256)).unwrap();
        detector.checks.send_modify(|it| it.waiting_since = Some(Instant::now()));
        assert!(detector.is_blocked_by(&repeated));
        answer("It was the worst of times");
        assert!(!detector.is_blocked_by(&repeated));
    }
}
