//! A request's fields, taken one at a time, so that each error names its parameter and nothing
//! that a client asked for is left unread.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde_json::Value;
use serde_json::value::RawValue;

use super::ApiError;

/// Fields that cannot change an answer.
const INERT: [&str; 8] = [
    "metadata",
    "model",
    "parallel_tool_calls",
    "prompt_cache_key",
    "prompt_cache_retention",
    "safety_identifier",
    "service_tier",
    "user",
];

/// Fields that the engine cannot honour, with the values that ask for nothing. Many clients send
/// those by default.
const NEUTRAL: [(&str, &[&str]); 16] = [
    ("best_of", &["1"]),
    ("echo", &["false"]),
    ("frequency_penalty", &["0", "0.0"]),
    ("function_call", &[r#""none""#, r#""auto""#]),
    ("functions", &["[]"]),
    ("logit_bias", &["{}"]),
    ("logprobs", &["false"]),
    ("modalities", &[r#"["text"]"#]),
    ("n", &["1"]),
    ("presence_penalty", &["0", "0.0"]),
    ("response_format", &[r#"{"type":"text"}"#]),
    ("store", &["false"]),
    ("suffix", &[r#""""#]),
    ("tool_choice", &[r#""none""#, r#""auto""#]),
    ("tools", &["[]"]),
    ("top_logprobs", &["0"]),
];

/// Values stay as text until their type is known: a tree of them can be thirty times as large.
pub struct Fields<'a>(BTreeMap<String, &'a RawValue>);

impl<'a> Fields<'a> {
    pub fn parse(body: &'a [u8]) -> Result<Self, ApiError> {
        let body = body.strip_prefix("\u{feff}".as_bytes()).unwrap_or(body);
        let mut fields: BTreeMap<String, &RawValue> =
            serde_json::from_slice(body).map_err(|error| {
                ApiError::invalid(format!(
                    "The body must be a JSON object: {:.200}.",
                    error.to_string()
                ))
            })?;
        fields.retain(|_, value| value.get() != "null");
        Ok(Self(fields))
    }

    pub fn take<T: Deserialize<'a>>(
        &mut self,
        name: &str,
        expected: &str,
    ) -> Result<Option<T>, ApiError> {
        self.take_as(name, expected, read)
    }

    /// `convert` gives `None` for a value that is not as `expected`.
    pub fn take_as<T>(
        &mut self,
        name: &str,
        expected: &str,
        convert: impl FnOnce(&'a RawValue) -> Option<T>,
    ) -> Result<Option<T>, ApiError> {
        self.0
            .remove(name)
            .map(|value| convert(value).ok_or_else(|| must_be(name, expected)))
            .transpose()
    }

    /// Refuses any field that was not taken and would matter.
    pub fn finish(self) -> Result<(), ApiError> {
        for (name, value) in self.0.iter().filter(|(name, _)| !INERT.contains(&name.as_str())) {
            let advice = match NEUTRAL.iter().find(|(known, _)| known == name) {
                Some((_, neutral)) if is_among(value, neutral) => continue,
                Some((_, neutral)) => format!("Leave it out, or set it to {}", neutral[0]),
                None => "Check its spelling, or leave it out".into(),
            };
            return Err(unsupported(name, &advice));
        }
        Ok(())
    }
}

pub fn read<'a, T: Deserialize<'a>>(value: &'a RawValue) -> Option<T> {
    serde_json::from_str(value.get()).ok()
}

pub fn must_be(name: &str, expected: &str) -> ApiError {
    ApiError::parameter("invalid_value", name, format_args!("must be {expected}"))
}

pub fn unsupported(name: &str, advice: &str) -> ApiError {
    ApiError::parameter(
        "unsupported_parameter",
        name,
        format_args!("is not supported by this engine. {advice}"),
    )
}

fn is_among(value: &RawValue, short_values: &[&str]) -> bool {
    let compact = (value.get().len() < 256).then(|| read::<Value>(value)).flatten();
    compact.is_some_and(|value| short_values.contains(&value.to_string().as_str()))
}
