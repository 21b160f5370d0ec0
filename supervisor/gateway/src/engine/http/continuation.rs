//! The request that asks an engine for the rest of one choice.

use serde_json::Value;
use serde_json::value::{RawValue, to_raw_value};

use super::Family;
use super::gate::Rules;
use crate::api::{Api, ApiError, Ask, Object, read};
use crate::engine::TEXT_MAX_TOKENS;
use crate::transcript::Choice;

/// Fields under which an engine cannot go on from the middle: a grammar would start over, an echo
/// would be repeated, and a search has no middle.
const FROM_THE_START: [&str; 15] = [
    "best_of",
    "ebnf",
    "echo",
    "grammar",
    "guided_choice",
    "guided_grammar",
    "guided_json",
    "guided_regex",
    "include_stop_str_in_output",
    "json_schema",
    "prompt_logprobs",
    "regex",
    "structural_tag",
    "structured_outputs",
    "use_beam_search",
];

pub struct Continuation {
    pub path: &'static str,
    pub request: Object,
    /// How many tokens of the answer the request holds.
    pub given_tokens: u32,
    /// Whether `max_tokens` is used up, so that there is nothing to ask.
    pub is_spent: bool,
    pub rules: Rules,
}

impl Continuation {
    pub fn of(ask: &Ask, index: usize, so_far: &Choice, family: Family) -> Result<Self, ApiError> {
        let is_verbatim = !ask.is_chat() || family.continues_verbatim();
        let (given, given_tokens) = match is_verbatim {
            true => (so_far.text.as_str(), so_far.tokens),
            false => (so_far.text.trim_end(), so_far.solid_tokens),
        };
        let mut request = ask.body.clone();
        let can_extend = match ask.is_chat() {
            true => extend_chat(&mut request, ask, &so_far.reasoning, given, family)?,
            false => extend_prompt(&mut request, ask.prompt_of(index)?, given),
        };
        let is_spent = lower_limits(&mut request, ask, given_tokens, family);
        request.remove("n");
        if let (Some(seed), 1..) = (ask.seed, index) {
            request.set("seed", seed.wrapping_add(index as u64).cast_signed());
        }
        // This API names the stop string that was met, and not every engine tells.
        let ends_at_stop = ask.api == Api::Messages;
        if ends_at_stop {
            request.remove("stop");
        }
        family.ask_for_counts(&mut request);

        let rules = Rules {
            holds_all: !can_extend || is_constrained(&ask.body),
            needs_text: !is_verbatim && given.is_empty(),
            is_past_reasoning: !is_verbatim && !given.is_empty(),
            sent_already: so_far.text[given.len()..].into(),
            stops: ask.stops.clone(),
            ends_at_stop,
        };
        let path = if ask.is_chat() { Api::Chat.path() } else { Api::Completions.path() };
        Ok(Self { path, request, given_tokens, is_spent, rules })
    }
}

/// Says whether the prompt is of a kind that can be extended.
fn extend_prompt(request: &mut Object, prompt: &RawValue, text: &str) -> bool {
    let extended = read::<String>(prompt).map(|prompt| prompt + text);
    match &extended {
        Some(extended) => request.set("prompt", extended),
        None => request.set("prompt", prompt),
    }
    extended.is_some()
}

/// Says whether the chat is of a kind that can be extended.
fn extend_chat(
    request: &mut Object,
    ask: &Ask,
    reasoning: &str,
    text: &str,
    family: Family,
) -> Result<bool, ApiError> {
    let mut messages = ask.messages()?;
    let last: Object = messages.last().copied().and_then(read).unwrap_or_default();
    // The client may have begun the answer itself. llama.cpp assumes so unasked.
    let is_prefilled = last.peek("role") == Some("assistant")
        && (family == Family::LlamaCpp || ask.body.peek("continue_final_message") == Some(true));
    let begun = if is_prefilled { last } else { Object::default().with("role", "assistant") };
    let Ok(content) = begun.get::<String>("content", "text") else { return Ok(false) };

    if is_prefilled {
        messages.pop();
    } else if reasoning.is_empty() && text.is_empty() {
        return Ok(true);
    }
    let thought = begun.peek::<String>("reasoning_content").unwrap_or_default() + reasoning;
    let thought = Some(thought).filter(|thought| !thought.is_empty());
    let message = (begun.with("content", content.unwrap_or_default() + text))
        .with("reasoning", &thought)
        .with("reasoning_content", &thought);
    let message = to_raw_value(&message).map_err(|error| ApiError::internal("go on", error))?;
    messages.push(&message);
    request.set("messages", messages);
    family.ask_to_continue(request);
    Ok(true)
}

/// Says whether no token is left.
fn lower_limits(request: &mut Object, ask: &Ask, given_tokens: u32, family: Family) -> bool {
    let has_default = !ask.is_chat() && family != Family::LlamaCpp;
    let most = ask.max_tokens.or(ask.body.peek("n_predict"));
    let left = most.or(has_default.then_some(TEXT_MAX_TOKENS));
    let left = left.map(|most| most.saturating_sub(given_tokens));
    ["max_completion_tokens", "n_predict"].iter().for_each(|name| request.remove(name));
    request.set("max_tokens", left);
    if let Some(least) = ask.body.peek::<u32>("min_tokens") {
        request.set("min_tokens", least.saturating_sub(given_tokens));
    }
    left == Some(0)
}

fn is_constrained(body: &Object) -> bool {
    let is_set = |name: &&str| body.raw(name).is_some_and(|it| !["false", "1"].contains(&it.get()));
    let format = body.peek::<Object>("response_format");
    let tool_choice = body.peek::<Value>("tool_choice");
    FROM_THE_START.iter().any(is_set)
        || format.is_some_and(|format| format.peek::<&str>("type").is_some_and(|it| it != "text"))
        || tool_choice.is_some_and(|choice| choice != "auto" && choice != "none")
}
