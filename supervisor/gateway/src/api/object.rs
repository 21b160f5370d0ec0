//! A JSON object whose values stay as text until they are needed. A tree of them can be thirty
//! times as large, and would lose the order of a schema's properties, which a model heeds.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_json::value::{RawValue, to_raw_value};

use super::ApiError;

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Object(BTreeMap<String, Box<RawValue>>);

impl Object {
    /// A null is taken for an absent field.
    pub fn parse(body: &[u8]) -> Result<Self, ApiError> {
        let body = body.strip_prefix("\u{feff}".as_bytes()).unwrap_or(body);
        let mut object: Self = serde_json::from_slice(body).map_err(|error| {
            ApiError::invalid(format!(
                "The body must be a JSON object: {:.200}.",
                error.to_string()
            ))
        })?;
        object.0.retain(|_, value| value.get() != "null");
        Ok(object)
    }

    pub fn fields(&self) -> impl Iterator<Item = (&str, &RawValue)> {
        self.0.iter().map(|(name, value)| (name.as_str(), &**value))
    }

    pub fn raw(&self, name: &str) -> Option<&RawValue> {
        self.0.get(name).map(|value| &**value)
    }

    /// `None` also if it is of another type.
    pub fn peek<'a, T: Deserialize<'a>>(&'a self, name: &str) -> Option<T> {
        read(self.raw(name)?)
    }

    pub fn get<'a, T: Deserialize<'a>>(
        &'a self,
        name: &str,
        expected: &str,
    ) -> Result<Option<T>, ApiError> {
        self.get_as(name, expected, read)
    }

    /// `convert` gives `None` for a value that is not as `expected`.
    pub fn get_as<'a, T>(
        &'a self,
        name: &str,
        expected: &str,
        convert: impl FnOnce(&'a RawValue) -> Option<T>,
    ) -> Result<Option<T>, ApiError> {
        self.raw(name)
            .map(|value| convert(value).ok_or_else(|| must_be(name, expected)))
            .transpose()
    }

    /// A null removes the field.
    pub fn set(&mut self, name: &str, value: impl Serialize) {
        match to_raw_value(&value).expect("plain data can be written to memory") {
            value if value.get() == "null" => self.remove(name),
            value => _ = self.0.insert(name.into(), value),
        }
    }

    pub fn with(mut self, name: &str, value: impl Serialize) -> Self {
        self.set(name, value);
        self
    }

    pub fn remove(&mut self, name: &str) {
        self.0.remove(name);
    }

    /// A copy with only these fields.
    pub fn only(&self, names: &[&str]) -> Self {
        names.iter().fold(Self::default(), |copy, name| copy.with(name, self.raw(name)))
    }

    pub fn to_bytes(&self) -> Vec<u8> {
        serde_json::to_vec(self).expect("plain data can be written to memory")
    }
}

pub fn read<'a, T: Deserialize<'a>>(value: &'a RawValue) -> Option<T> {
    serde_json::from_str(value.get()).ok()
}

pub fn must_be(name: &str, expected: &str) -> ApiError {
    ApiError::parameter("invalid_value", name, format_args!("must be {expected}"))
}
