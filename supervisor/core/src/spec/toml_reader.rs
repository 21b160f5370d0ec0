//! Reads typed values out of TOML, with errors that know their place and their fix.

use std::collections::BTreeMap;
use std::ops::{Range, RangeInclusive};
use std::time::Duration;

use toml::Spanned;
use toml::de::{DeTable, DeValue};

use super::error::{SpecError, suggest};
use super::file::KEYS;
use super::template::{self, Template};

/// The file's text, and the variables and roles that its strings may name.
#[derive(Clone, Copy)]
pub(super) struct Source<'a> {
    pub text: &'a str,
    pub vars: &'a BTreeMap<String, String>,
    pub roles: &'a [String],
}

/// A table, which may be absent from the file.
pub(super) struct Table<'a> {
    source: Source<'a>,
    prefix: String,
    entries: Option<&'a DeTable<'a>>,
}

/// A value in the file, which knows its key and position.
#[derive(Clone)]
pub(super) struct Value<'a> {
    source: Source<'a>,
    /// The value's dotted key.
    path: String,
    value: &'a Spanned<DeValue<'a>>,
}

impl<'a> Table<'a> {
    pub fn root(source: Source<'a>, entries: &'a DeTable<'a>) -> Self {
        Self { source, prefix: String::new(), entries: Some(entries) }
    }

    /// Refuses any key but these.
    pub fn only(self, keys: &[&str]) -> Result<Self, SpecError> {
        let mut names = self.entries.into_iter().flat_map(|entries| entries.keys());
        let Some(stray) = names.find(|name| !keys.contains(&name.get_ref().as_ref())) else {
            return Ok(self);
        };
        let problem = format!("unknown key `{}{}`", self.prefix, stray.get_ref().escape_debug());
        let fix = if !self.prefix.is_empty() && KEYS.contains(&stray.get_ref().as_ref()) {
            "Move it above the first [table].".into()
        } else {
            suggest(stray.get_ref(), keys.iter().copied())
        };
        Err(SpecError::new(problem, fix).at(self.source.text, stray.span()))
    }

    pub fn is_present(&self) -> bool {
        self.entries.is_some()
    }

    pub fn values(&self) -> impl Iterator<Item = (&'a str, Value<'a>)> {
        self.entries.into_iter().flatten().map(|(key, value)| {
            let key = key.get_ref().as_ref();
            (key, Value { source: self.source, path: format!("{}{key}", self.prefix), value })
        })
    }

    pub fn get(&self, key: &str) -> Option<Value<'a>> {
        self.values().find_map(|(name, value)| (name == key).then_some(value))
    }

    pub fn read<T>(
        &self,
        key: &str,
        read: impl FnOnce(&Value<'a>) -> Result<T, SpecError>,
    ) -> Result<Option<T>, SpecError> {
        self.get(key).as_ref().map(read).transpose()
    }

    pub fn table(&self, key: &str) -> Result<Table<'a>, SpecError> {
        let entries = self.read(key, |value| match value.value.get_ref() {
            DeValue::Table(entries) => Ok(entries),
            _ => {
                Err(value.error("must be a table", format!("Write [{key}], with its keys below.")))
            }
        })?;
        Ok(Table { source: self.source, prefix: format!("{}{key}.", self.prefix), entries })
    }

    /// Each `[[key]]`, as a value for errors about the whole of it, and as a table.
    pub fn tables(&self, key: &str) -> Result<Vec<(Value<'a>, Table<'a>)>, SpecError> {
        let Some(list) = self.get(key) else { return Ok(Vec::new()) };
        let fix = format!("Write [[{key}]] above each, with its keys below.");
        let expected = || list.error("must be a list of tables", &fix);
        let table = |item: Value<'a>| {
            let DeValue::Table(entries) = item.value.get_ref() else { return Err(expected()) };
            let (source, prefix) = (self.source, format!("{key}."));
            Ok((item, Table { source, prefix, entries: Some(entries) }))
        };
        list.items().ok_or_else(expected)?.into_iter().map(table).collect()
    }
}

impl<'a> Value<'a> {
    pub fn span(&self) -> Range<usize> {
        self.value.span()
    }

    pub fn error(&self, problem: impl std::fmt::Display, fix: impl Into<String>) -> SpecError {
        SpecError::new(format!("`{}` {problem}", self.path), fix).at(self.source.text, self.span())
    }

    /// Makes an error that says what the value should be, with an example.
    pub fn expected(&self, what: &str, example: &str) -> SpecError {
        let key = self.path.rsplit('.').next().unwrap_or_default();
        self.error(format_args!("must be {what}"), format!("For example: {key} = {example}"))
    }

    pub fn items(&self) -> Option<Vec<Value<'a>>> {
        let DeValue::Array(items) = self.value.get_ref() else { return None };
        let item = |value| Value { source: self.source, path: self.path.clone(), value };
        Some(items.iter().map(item).collect())
    }

    /// A string, or a number, date or truth value as it was written.
    pub fn scalar(&self) -> Result<String, SpecError> {
        match self.value.get_ref() {
            DeValue::String(text) if text.contains('\0') => {
                Err(self.error("holds a NUL character", "Remove it: no program can be given one."))
            }
            DeValue::String(text) => Ok(text.to_string()),
            DeValue::Array(_) | DeValue::Table(_) => {
                Err(self.error("must hold text here", "Put the value in quotes."))
            }
            DeValue::Integer(number) if number.radix() == 10 => Ok(number.as_str().into()),
            _ => Ok(self.source.text[self.span()].into()),
        }
    }

    pub fn template(&self) -> Result<Template, SpecError> {
        Template::parse(&self.scalar()?, self.source)
            .map_err(|error| error.at(self.source.text, self.span()))
    }

    /// Text that may use variables, but nothing that is known only at launch.
    pub fn text(&self) -> Result<String, SpecError> {
        let literal = self.template()?.literal().map(str::to_owned);
        literal.ok_or_else(|| {
            self.error("is the same for every rank", "Use no placeholder here but {vars.NAME}.")
        })
    }

    pub fn command(&self) -> Result<Vec<Template>, SpecError> {
        let expected = || {
            self.expected("a list: the program, then its arguments", r#"["python3", "train.py"]"#)
        };
        let items = self.items().unwrap_or_default();
        let program = items.first().filter(|it| it.items().is_none()).ok_or_else(expected)?;
        if program.template()?.literal() == Some("") {
            return Err(expected());
        }
        self.arguments()
    }

    pub fn arguments(&self) -> Result<Vec<Template>, SpecError> {
        Ok(self.list(r#"["--port", "{port}"]"#, Self::argument_or_group)?.concat())
    }

    /// One argument, or an optional group: a list of arguments that is left out as a whole if a
    /// variable in it is empty.
    fn argument_or_group(&self) -> Result<Vec<Template>, SpecError> {
        let Some(items) = self.items() else { return Ok(vec![self.template()?]) };
        let group = items.iter().map(Self::template).collect::<Result<_, _>>()?;
        let words: Vec<_> = items.iter().map(Self::scalar).collect::<Result<_, _>>()?;
        let is_used = |name| words.iter().any(|word| template::uses_variable(word, name));
        let used: Vec<_> = self.source.vars.iter().filter(|(name, _)| is_used(name)).collect();
        if used.is_empty() {
            return Err(self.error(
                "has an optional group that no variable can turn off",
                "Use a {vars.NAME} in this inner list, or remove its brackets.",
            ));
        }
        Ok(if used.iter().any(|(_, value)| value.is_empty()) { Vec::new() } else { group })
    }

    pub fn list<T>(
        &self,
        example: &str,
        read: impl Fn(&Self) -> Result<T, SpecError>,
    ) -> Result<Vec<T>, SpecError> {
        self.items().ok_or_else(|| self.expected("a list", example))?.iter().map(read).collect()
    }

    /// Whether the value is this word, in any case.
    pub fn is_word(&self, word: &str) -> Result<bool, SpecError> {
        Ok(self.text_or_nothing()?.trim().eq_ignore_ascii_case(word))
    }

    pub fn switch(&self) -> Result<bool, SpecError> {
        let switch = self.text_or_nothing()?.trim().parse();
        switch.map_err(|_| self.expected("true or false", "true"))
    }

    pub fn bytes(&self) -> Result<u64, SpecError> {
        let bytes = parse_size(&self.text_or_nothing()?);
        bytes.ok_or_else(|| self.expected("a size with its unit (MiB or GiB)", r#""2GiB""#))
    }

    pub fn count(&self, range: RangeInclusive<u32>) -> Result<u32, SpecError> {
        let count =
            self.text_or_nothing()?.trim().parse().ok().filter(|count| range.contains(count));
        let what = format!("a whole number from {} to {}", range.start(), range.end());
        count.ok_or_else(|| self.expected(&what, "2"))
    }

    pub fn duration(&self, shortest: Duration) -> Result<Duration, SpecError> {
        const MAX_DURATION: Duration = Duration::from_secs(365 * 24 * 3600);
        let duration = humantime::parse_duration(self.text_or_nothing()?.trim())
            .map_err(|_| self.expected("a duration with its unit (ms, s, m or h)", r#""30s""#))?;
        if !(shortest..=MAX_DURATION).contains(&duration) {
            let what = format!("from {} to a year", humantime::format_duration(shortest));
            return Err(self.expected(&what, r#""30s""#));
        }
        Ok(duration)
    }

    pub fn one_of<T: Copy>(&self, choices: &[(&str, T)]) -> Result<T, SpecError> {
        let word = self.text()?;
        let choice = choices.iter().find(|(name, _)| name.eq_ignore_ascii_case(word.trim()));
        choice.map(|(_, value)| *value).ok_or_else(|| {
            let fix = suggest(&word, choices.iter().map(|(name, _)| *name));
            self.error(format_args!("cannot be {word:?}"), fix)
        })
    }

    /// The value's text, or "" for a list or a table, so that the caller can say what it expected.
    fn text_or_nothing(&self) -> Result<String, SpecError> {
        match self.value.get_ref() {
            DeValue::Array(_) | DeValue::Table(_) => Ok(String::new()),
            _ => self.text(),
        }
    }
}

/// Reads a number and its unit as bytes. A bare `K`, `M` or `G` is binary, as in nccl-tests.
pub(super) fn parse_size(text: &str) -> Option<u64> {
    let number = text.trim().trim_end_matches(char::is_alphabetic);
    let unit = text.trim()[number.len()..].trim_end_matches("iB");
    let unit: bytesize::Unit = format!("{unit}iB").parse().or_else(|_| unit.parse()).ok()?;
    let bytes = number.trim().parse::<f64>().ok()? * unit.bytes() as f64;
    (bytes.is_finite() && bytes >= 0.0).then_some(bytes as u64)
}
