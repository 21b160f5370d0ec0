//! A line in which a phrase was found, and the one place that knows what launchers put before it.

use std::net::Ipv4Addr;
use std::ops::Range;
use std::str::FromStr;

use memchr::{memchr2_iter, memmem};

/// A line of a log, split around the phrase that was found in it.
pub struct Line<'a> {
    pub number: u64,
    pub text: &'a str,
    pub before: &'a str,
    pub phrase: &'a str,
    pub after: &'a str,
}

/// What a line's prefixes say of its writer.
#[derive(Debug, Default, PartialEq)]
pub struct Prefix<'a> {
    /// The host's name or address.
    pub host: Option<&'a str>,
    pub pid: Option<u32>,
    pub rank: Option<u32>,
    /// A rank within some group, which in a simple job is the whole.
    pub likely_rank: Option<u32>,
}

impl<'a> Line<'a> {
    pub fn new(number: u64, text: &'a str, phrase: Range<usize>) -> Self {
        let (before, after) = (&text[..phrase.start], &text[phrase.end..]);
        Self { number, text, before, phrase: &text[phrase], after }
    }

    pub fn has(&self, words: &str) -> bool {
        self.text.contains(words)
    }

    pub fn has_any(&self, words: &[&str]) -> bool {
        words.iter().any(|it| self.has(it))
    }

    pub fn number_after<T: FromStr>(&self, label: &str) -> Option<T> {
        leading(self.text.split_once(label)?.1)
    }

    pub fn word_after(&self, label: &str) -> Option<&'a str> {
        Some(word(self.text.split_once(label)?.1))
    }

    /// Whether the line tells of an error that was raised, and not of one that will be retried.
    pub fn is_error(&self) -> bool {
        const MARKS: &[&str] = &[
            "Error: ",
            "Exception: ",
            "Value error, ",
            "NCCL WARN",
            "what():",
            "NVRM",
            "Kill",
            "oom",
        ];
        self.has_any(MARKS) && !self.is_warning()
    }

    /// Whether the line is a warning, or tells of a retry. An error may quote a warning.
    pub fn is_warning(&self) -> bool {
        let start = self.text.split_once("Error: ").map_or(self.text, |it| it.0);
        ["Warning", "WARNING"].iter().any(|it| start.contains(it)) || self.has("etrying")
    }

    pub fn prefix(&self) -> Prefix<'a> {
        let mut prefix = Prefix::default();
        prefix.read_label(self.text.trim_start_matches(['\u{feff}', ' ']));
        let head = &self.text.as_bytes()[..self.before.len() + 1];
        for at in memchr2_iter(b'[', b'(', head) {
            let inside = &self.text[at + 1..];
            let Some(end) = inside
                .bytes()
                .take(96)
                .position(|it| it == b']' || (it == b')' && head[at] == b'('))
            else {
                continue;
            };
            match head[at] {
                b'[' => prefix.read_brackets(&self.text[..at], &inside[..end], &inside[end + 1..]),
                _ => prefix.read_process(&inside[..end]),
            }
        }
        prefix
    }
}

impl<'a> Prefix<'a> {
    /// Reads the label that Compose, pdsh, Slurm, kubectl or the journal starts a line with.
    fn read_label(&mut self, text: &'a str) {
        let Some((first, rest)) = text.split_once(' ') else { return };
        let is_clock =
            |word: &str| word.len() >= 8 && word.bytes().filter(|&it| it == b':').count() >= 2;
        let label = if rest.trim_start().starts_with('|') {
            first
        } else if let Some(label) = first.strip_suffix(':') {
            label
        } else if let Some(label) = first.strip_prefix('[').and_then(|it| it.strip_suffix(']')) {
            label.split('/').nth(1).unwrap_or(label)
        } else if first == "rank" {
            return self.likely_rank = leading(rest);
        } else {
            let mut words =
                text.split_ascii_whitespace().take(5).skip_while(|it| !is_clock(it)).skip(1);
            let (host, unit) = (words.next().filter(|it| is_host(it)), words.next());
            return self.host =
                host.filter(|_| unit.is_some_and(|it| it == "kernel:" || it.ends_with("]:")));
        };
        if let Ok(rank) = label.trim_start_matches("rank").trim_start_matches(['-', '_']).parse() {
            self.likely_rank = Some(rank);
        } else if is_host(label) && !label.starts_with("mlx") && !label.starts_with("python") {
            let is_name = !first.ends_with(':') || label.contains(|it: char| it.is_ascii_digit());
            self.host = is_name.then_some(label);
        }
    }

    fn read_brackets(&mut self, before: &'a str, inside: &str, after: &str) {
        if let Some(rank) = inside.strip_prefix("rank") {
            self.rank = leading(rank.trim_start_matches(':')).or(self.rank);
        } else if after.starts_with("<std") {
            // Open MPI: [job,rank]<stdout>:
            self.rank = inside.rsplit(',').next().and_then(leading);
        } else if inside.len() <= 2 {
            // NCCL: host:pid:thread [device]
            let mut parts = before.trim_end().rsplit([' ', ':', ']', ')']);
            let mut number = || parts.next()?.parse::<u32>().ok();
            if let (Some(_thread), Some(pid), Some(host)) = (number(), number(), parts.next())
                && (after.starts_with(" NCCL ") || after.contains(" NCCL WARN"))
            {
                (self.host, self.pid) = (Some(host), Some(pid));
            }
        } else if let Some(rank) = inside.strip_prefix("default") {
            self.likely_rank = leading(rank);
        } else if let Some((rest, last)) = inside.rsplit_once(' ') {
            if rest.ends_with("Rank") {
                self.likely_rank = leading(last);
            } else if let Some((_, rank)) =
                inside.split_once(" TP").filter(|_| !inside.contains(" PP"))
            {
                self.likely_rank = leading(rank);
            }
        }
    }

    /// Reads the labels of vLLM and Ray: `(Worker_TP1 pid=9)`, `(VllmWorker rank=1 pid=9)` and
    /// `(Actor pid=9, ip=10.0.0.2)`.
    fn read_process(&mut self, inside: &'a str) {
        let Some(at) = memmem::find(inside.as_bytes(), b"pid=") else { return };
        let (name, rest) = (&inside[..at], &inside[at + "pid=".len()..]);
        self.pid = leading(rest);
        self.host = rest.split_once("ip=").map(|it| word(it.1)).or(self.host);
        let rank = name.strip_prefix("Worker_TP").or(name.strip_prefix("VllmWorker rank="));
        let rank = rank.or(name.strip_prefix("Worker_PP").filter(|it| !it.contains("TP")));
        self.likely_rank = rank.and_then(leading).or(self.likely_rank);
    }
}

/// Whether a text starts with a label in brackets, a level, a date, or a host and a pid.
pub fn has_log_prefix(text: &[u8]) -> bool {
    const LABELS: [&[u8]; 6] = [b"INFO", b"DEBUG", b"WARNING", b"ERROR", b"(raylet", b"(pid="];
    match text {
        [b'[', ..] | [b'(', b'A'..=b'Z', ..] => true,
        [b'2', b'0', _, _, b'-' | b'/', ..] => true,
        [b'I' | b'W' | b'E', b'0' | b'1', b'0'..=b'9', b'0'..=b'3', ..] => true,
        _ => {
            let mut first_word = text.windows(2).take(64).take_while(|it| !b" =/".contains(&it[0]));
            first_word.any(|it| it[0].is_ascii_digit() && it[1] == b':')
                || LABELS.iter().any(|label| text.starts_with(label))
        }
    }
}

/// Whether a label is a host, as opposed to a time since boot or a log level.
fn is_host(label: &str) -> bool {
    let is_name = label.contains(|it: char| it.is_ascii_lowercase())
        && !label.starts_with(|it: char| it.is_ascii_uppercase())
        && !matches!(label, "debug" | "info" | "warn" | "warning" | "error" | "stdout" | "stderr");
    word(label) == label && (is_name || label.parse::<Ipv4Addr>().is_ok())
}

/// The number that a text starts with, after any spaces.
pub fn leading<T: FromStr>(text: &str) -> Option<T> {
    let text = text.trim_ascii_start();
    let sign = usize::from(text.starts_with('-'));
    text[..sign + text.bytes().skip(sign).take_while(u8::is_ascii_digit).count()].parse().ok()
}

/// The number that a text ends with, before any spaces.
pub fn trailing<T: FromStr>(text: &str) -> Option<T> {
    let text = text.trim_ascii_end();
    text[text.len() - text.bytes().rev().take_while(u8::is_ascii_digit).count()..].parse().ok()
}

/// The name, version or IPv4 address that a text starts with, after any spaces.
pub fn word(text: &str) -> &str {
    let text = text.trim_ascii_start();
    let is_part = |it: &u8| it.is_ascii_alphanumeric() || b".-_".contains(it);
    text[..text.bytes().take(64).take_while(is_part).count()].trim_end_matches('.')
}
