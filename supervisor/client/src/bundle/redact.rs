//! Removes secrets from a document: those that we know, and whatever looks like one.

use std::collections::BTreeSet;

use regex::Regex;
use ringkeeper_host::log::strip_escapes;
use serde_json::Value;

pub const REMOVED: &str = "[removed]";
/// Removing a shorter text wherever it occurs would ruin the rest.
const MIN_SECRET_LENGTH: usize = 6;

/// How the name of a secret ends. It must not match `max_tokens` or `tokenizer`.
const NAME: &str = r"(?i:token|secret|passw(?:or)?d|passphrase|credentials?|signature|authorization|cookie|webhook|(?:api|access|secret|private|account|[_.-])key|[_-](?:pass|pwd|auth|dsn)|\bsig)(?i:_id|_url|_?[0-9]+)?";
/// The patterns of secrets. In each, the text that the first group matches is kept.
const SHAPES: [&str; 7] = [
    r#"((?:NAME)\\?["']?\s*[=:]\s*)(?:\[[^\]]*\]?|[\w(]*(?:\\?"[^"]*"|'[^']*')|(?i:bearer |basic |token )?[^\s,&"'\])}]+)"#,
    r#"(--[\w-]*(?:NAME)["']?,?\s+["']?)[^\s"'-][^\s"']*"#,
    r"((?i:bearer)\s+)[\w.~+/=-]{8,}",
    r"(://)(?:[^/\s]+|[^/\s:@]+:[^\s@]+)@",
    r"(hooks\.slack\.com/|discord\.com/api/webhooks/)\S+",
    r"()\b(?:(?:hf_|sk-|gh[pousr]_|github_pat_|glpat-|xox[a-z]-|nvapi-|AIza|AKIA|ASIA)[\w-]{16,}|eyJ[\w-]+\.[\w-]+\.[\w-]+)",
    // A line of a PEM key.
    r"(^|\s|\\n)[A-Za-z0-9+/]{64,}={0,2}",
];

/// Removes the secrets that it has been told of, and whatever looks like one.
pub struct Redactor {
    known: BTreeSet<String>,
    name: Regex,
    shapes: [Regex; SHAPES.len()],
}

impl Default for Redactor {
    fn default() -> Self {
        Self::new()
    }
}

impl Redactor {
    /// A redactor that knows no secret yet.
    pub fn new() -> Self {
        let compile = |pattern: &str| {
            Regex::new(&pattern.replace("NAME", NAME)).expect("the patterns are tested")
        };
        Self { known: BTreeSet::new(), name: compile("(?:NAME)$"), shapes: SHAPES.map(compile) }
    }

    /// Adds a known secret. Logs come in lines, so each of its lines counts as a secret too.
    pub fn add(&mut self, secret: &str) {
        let lines = secret.lines().map(str::trim).filter(|line| line.len() >= MIN_SECRET_LENGTH);
        self.known.extend(lines.map(String::from));
    }

    /// Notes each text that is named as a secret: by its key, by the flag before it, or in itself.
    pub fn learn(&mut self, value: &Value) {
        let mut note = |name: &str, value: Option<&str>| {
            if let Some(secret) = value.filter(|_| self.name.is_match(name)) {
                self.add(secret);
            }
        };
        match value {
            Value::Object(fields) => {
                fields.iter().for_each(|(name, value)| note(name, value.as_str()));
                fields.values().for_each(|value| self.learn(value));
            }
            Value::Array(items) => {
                for [flag, value] in items.array_windows() {
                    note(
                        flag.as_str().filter(|it| it.starts_with('-')).unwrap_or(""),
                        value.as_str(),
                    );
                }
                items.iter().for_each(|value| self.learn(value));
            }
            Value::String(text) => {
                text.split_once('=').inspect(|(name, value)| note(name, Some(value)));
                // The text may be a shell command, with a secret among its words.
                if text.contains(char::is_whitespace) {
                    let words = text.split_whitespace().map(|it| it.trim_matches(['"', '\'', ';']));
                    self.learn(&words.collect());
                }
            }
            _ => {}
        }
    }

    /// Removes the secrets from every text in a document.
    pub fn redact(&self, value: &mut Value) {
        match value {
            Value::String(text) => *text = self.clean(text),
            Value::Array(items) => {
                let mut follows_a_flag = false;
                for item in items {
                    let is_flag = item
                        .as_str()
                        .is_some_and(|it| it.starts_with('-') && self.name.is_match(it));
                    match std::mem::replace(&mut follows_a_flag, is_flag) {
                        true => *item = REMOVED.into(),
                        false => self.redact(item),
                    }
                }
            }
            Value::Object(fields) => {
                for (name, value) in fields {
                    match value.is_string() && self.name.is_match(name) {
                        true => *value = REMOVED.into(),
                        false => self.redact(value),
                    }
                }
            }
            _ => {}
        }
    }

    /// The text without its secrets.
    pub fn clean(&self, text: &str) -> String {
        // In reverse order, a secret is removed before any shorter one that it starts with.
        let text =
            self.known.iter().rev().fold(strip_escapes(text), |text, it| text.replace(it, "\0"));
        let by_shape =
            |text: String, shape: &Regex| shape.replace_all(&text, "${1}\0").into_owned();
        self.shapes.iter().fold(text, by_shape).replace('\0', REMOVED)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn what_looks_like_a_secret_goes() {
        let (redactor, long) = (Redactor::new(), "hunter2".repeat(10));
        for line in [
            "export DB_PASSWORD=hunter2",
            "Namespace(api_key=['hunter2'], port=8000)",
            r#"{"client_secret": "correct hunter2 battery"}"#,
            "serve --api-key hunter2 --port 8000",
            "Authorization: Basic hunter2",
            "Authorization: Token hunter2",
            "api_key=['first', 'hunter2'] secret=b'hunter2' password=SecretStr('hunter2')",
            "\x1b[33mapi_key\x1b[0m=\x1b[32m'hunter2'",
            "opening s3://me:a/hunter2@bucket",
            "sent Bearer hunter2hunter2",
            "cloning https://me:hunter2@git.example/repo",
            "GET /shard?X-Amz-Signature=hunter2&part=1",
            "posting to https://hooks.slack.com/services/hunter2",
            &format!("logged in with hf_{}", &long[..28]),
            &format!("2026-01-01T00:00:00.000Z o {long}"),
        ] {
            let clean = redactor.clean(line);
            assert!(!clean.contains("hunter2") && clean.contains(REMOVED), "{clean}");
        }
    }

    #[test]
    fn what_a_reader_needs_stays() {
        let redactor = Redactor::new();
        for line in [
            "max_tokens=128 tokenizer=fast --max-num-batched-tokens 8192",
            "NCCL WARN socketProgress: Connection closed by remote peer spark-2<41234>",
            "rank 1 (host spark-2, pid 977) was killed by SIGKILL",
            "loading s3://bucket/chat/step-12 from http://127.0.0.1:9000",
        ] {
            assert_eq!(redactor.clean(line), line);
        }
    }

    #[test]
    fn a_secret_of_the_job_goes_wherever_it_turns_up() {
        let mut redactor = Redactor::new();
        let command = ["serve", "--api-key", "first-one", "--token=second-one", "--password", "x"];
        let job = json!({"env": {"HF_TOKEN": "third-one"}, "command": command});
        redactor.learn(&job);
        let mut bundle = json!([job["command"], "got first-one, second-one and third-one"]);
        redactor.redact(&mut bundle);
        let command = ["serve", "--api-key", REMOVED, "--token=[removed]", "--password", REMOVED];
        assert_eq!(bundle, json!([command, "got [removed], [removed] and [removed]"]));
    }

    #[test]
    fn a_secret_goes_though_it_is_short_or_in_a_line_for_a_shell() {
        let mut redactor = Redactor::new();
        redactor.learn(&json!(["sh", "-c", "cd x; serve --api-key 'hunter2'; exit"]));
        let mut bundle = json!({"VLLM_API_KEY": "abc", "line": "using hunter2"});
        redactor.redact(&mut bundle);
        assert_eq!(bundle, json!({"VLLM_API_KEY": REMOVED, "line": "using [removed]"}));
    }
}
