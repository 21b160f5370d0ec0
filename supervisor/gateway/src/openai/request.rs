//! Turns a completion request into what an engine is asked.

use prost::Message as _;
use ringkeeper_proto::engine::generation::Prompt;
use ringkeeper_proto::engine::{Chat, Generation, Message, Tokens};
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::value::RawValue;

use super::fields::{Fields, must_be, read, unsupported};
use super::{ApiError, Dialect};

/// OpenAI's default for `/v1/completions`. A chat has none.
const TEXT_MAX_TOKENS: u32 = 16;

/// A request that has been found valid.
pub struct Ask {
    pub dialect: Dialect,
    /// Without the epoch, the seed and the tokens so far, which each attempt fills in.
    pub generation: Generation,
    pub seed: Option<u64>,
    pub stream: bool,
    pub include_usage: bool,
}

#[derive(Deserialize)]
struct StreamOptions {
    include_usage: Option<bool>,
}

#[derive(Deserialize)]
struct ChatMessage<'a> {
    role: String,
    #[serde(borrow)]
    content: Option<&'a RawValue>,
    tool_calls: Option<Vec<IgnoredAny>>,
    function_call: Option<IgnoredAny>,
}

#[derive(Deserialize)]
struct Part {
    r#type: String,
    text: String,
}

impl Ask {
    pub fn parse(dialect: Dialect, body: &[u8]) -> Result<Self, ApiError> {
        let mut fields = Fields::parse(body)?;
        let (prompt, default_max_tokens) = match dialect {
            Dialect::Chat => (chat(&mut fields)?, None),
            Dialect::Text => (prompt(&mut fields)?, Some(TEXT_MAX_TOKENS)),
        };
        let old_max_tokens = count(&mut fields, "max_tokens")?;
        let generation = Generation {
            prompt: Some(prompt),
            max_tokens: count(&mut fields, "max_completion_tokens")?
                .or(old_max_tokens)
                .or(default_max_tokens),
            temperature: number_up_to(2.0, &mut fields, "temperature")?.unwrap_or(1.0),
            top_p: number_up_to(1.0, &mut fields, "top_p")?.unwrap_or(1.0),
            stop: stop(&mut fields)?,
            ..Generation::default()
        };
        let any_sign = |seed| read(seed).or_else(|| read(seed).map(i64::cast_unsigned));
        let seed = fields.take_as("seed", "a 64-bit integer", any_sign)?;
        let stream = fields.take("stream", "true or false")?.unwrap_or(false);
        let options =
            fields.take::<StreamOptions>("stream_options", r#"like {"include_usage": true}"#)?;
        fields.finish()?;
        let include_usage = options.and_then(|options| options.include_usage).unwrap_or(false);
        Ok(Self { dialect, generation, seed, stream, include_usage })
    }

    /// Equal for requests that ask the same, however they are spelled and whether or not they stream.
    pub fn fingerprint(&self) -> String {
        let mut hasher = blake3::Hasher::new();
        hasher.update(&self.generation.encode_length_delimited_to_vec());
        if let Some(seed) = self.seed {
            hasher.update(&seed.to_le_bytes());
        }
        hasher.finalize().to_string()
    }
}

fn chat(fields: &mut Fields) -> Result<Prompt, ApiError> {
    let expected = "a list of at least one message";
    let messages: Vec<&RawValue> = fields.take("messages", expected)?.unwrap_or_default();
    if messages.is_empty() {
        return Err(must_be("messages", expected));
    }
    let messages = messages.into_iter().enumerate().map(message).collect::<Result<_, _>>()?;
    Ok(Prompt::Chat(Chat { messages }))
}

fn message((index, message): (usize, &RawValue)) -> Result<Message, ApiError> {
    let place = |field| format!("messages[{index}]{field}");
    let message: ChatMessage =
        read(message).ok_or_else(|| must_be(&place(""), "an object with a role and content"))?;
    if message.function_call.is_some() || message.tool_calls.is_some_and(|calls| !calls.is_empty())
    {
        return Err(unsupported(&place(".tool_calls"), "Send text only"));
    }
    let role = match message.role.as_str() {
        "developer" => "system".into(),
        "system" | "user" | "assistant" => message.role,
        _ => return Err(must_be(&place(".role"), "system, developer, user or assistant")),
    };
    let parts = |content| {
        let parts = read::<Vec<Part>>(content)?.into_iter();
        parts.map(|part| (part.r#type == "text").then_some(part.text)).collect()
    };
    let content = message.content.and_then(|content| read(content).or_else(|| parts(content)));
    let content =
        content.ok_or_else(|| must_be(&place(".content"), "text, or a list of text parts"))?;
    Ok(Message { role, content })
}

fn prompt(fields: &mut Fields) -> Result<Prompt, ApiError> {
    let single = |prompt| {
        let ids = || read::<Vec<u32>>(prompt).filter(|ids| !ids.is_empty());
        read(prompt).map(Prompt::Text).or_else(|| Some(Prompt::Tokens(Tokens { ids: ids()? })))
    };
    let batch_of_one = |prompt| single(read::<[&RawValue; 1]>(prompt)?[0]);
    let expected = "one text or one list of token ids; send several prompts as several requests";
    let prompt = fields
        .take_as("prompt", expected, |prompt| single(prompt).or_else(|| batch_of_one(prompt)))?;
    prompt.ok_or_else(|| must_be("prompt", expected))
}

fn stop(fields: &mut Fields) -> Result<Vec<String>, ApiError> {
    let stops = |value| {
        let stops: Vec<String> = read(value).or_else(|| Some(vec![read(value)?]))?;
        (stops.len() <= 16 && stops.iter().all(|stop| (1..=1024).contains(&stop.len())))
            .then_some(stops)
    };
    let expected = "a text of 1 to 1024 bytes, or a list of at most 16 such";
    Ok(fields.take_as("stop", expected, stops)?.unwrap_or_default())
}

fn count(fields: &mut Fields, name: &str) -> Result<Option<u32>, ApiError> {
    fields.take_as(name, "a whole number from 1 to 4294967295", |value| {
        read(value).filter(|&count| count > 0)
    })
}

fn number_up_to(most: f32, fields: &mut Fields, name: &str) -> Result<Option<f32>, ApiError> {
    let in_range = |value| read(value).filter(|number| (0.0..=most).contains(number));
    fields.take_as(name, &format!("a number from 0 to {most}"), in_range)
}
