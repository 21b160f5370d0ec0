//! Streams text past all the rules' phrases at once. Lines that hold none are only counted.

use std::io::Read;
use std::sync::LazyLock;

use aho_corasick::{AhoCorasick, AhoCorasickKind, Input};
use memchr::{memchr, memchr_iter, memchr2, memrchr2};

use super::Unread;
use super::evidence::Evidence;
use super::line::Line;
use super::rules::{self, Rule};

const BLOCK: u64 = 256 << 10;
/// Of a line, a rule sees this much before its phrase and after it. So no line is too long.
const BEFORE: usize = 1 << 10;
const AFTER: usize = 4 << 10;
const ESCAPE: u8 = 0x1b;
const LONGEST_ESCAPE: usize = 32;

struct Phrases {
    searcher: AhoCorasick,
    rules: Vec<&'static Rule>,
    longest: usize,
}

static PHRASES: LazyLock<Phrases> = LazyLock::new(|| {
    let (phrases, rules): (Vec<&str>, _) =
        rules::all().flat_map(|rule| rule.phrases.iter().map(move |&it| (it, rule))).unzip();
    let searcher = AhoCorasick::builder().kind(Some(AhoCorasickKind::DFA)).build(phrases);
    let searcher = searcher.expect("a few hundred phrases fit");
    Phrases { longest: searcher.max_pattern_len(), searcher, rules }
});

/// The part of the text that is in memory. All positions are within it.
#[derive(Default)]
struct Window {
    text: Vec<u8>,
    /// Up to here, colours have been removed, and phrases found.
    plain: usize,
    searched: usize,
    /// There are `newlines` in the whole text before `counted`.
    counted: usize,
    newlines: u64,
}

pub fn scan(mut source: impl Read, evidence: &mut Evidence) -> Result<u64, Unread> {
    let mut window = Window::default();
    loop {
        let read = source.by_ref().take(BLOCK).read_to_end(&mut window.text);
        let is_last = !matches!(read, Ok(length) if length as u64 == BLOCK);
        window.strip_colours();
        window.search(window.text.len().saturating_sub(if is_last { 0 } else { AFTER }), evidence);
        if is_last {
            let is_unfinished = window.text.last().is_some_and(|&last| last != b'\n');
            let lines = window.newlines + u64::from(is_unfinished);
            return read.map(|_| lines).map_err(|error| Unread { lines, error });
        }
        window.slide();
    }
}

impl Window {
    fn strip_colours(&mut self) {
        let (mut from, mut to) = (self.plain, self.plain);
        while let Some(gap) = memchr(ESCAPE, &self.text[from..]) {
            let code = &self.text[from + gap..];
            let end =
                code.iter().take(LONGEST_ESCAPE).skip(2).position(|it| !(b'0'..=b'?').contains(it));
            let length = match end {
                Some(end) if code[1] == b'[' && code[end + 2].is_ascii_alphabetic() => end + 3,
                // The rest of it comes with the next block.
                None if code.len() < LONGEST_ESCAPE => break,
                _ => 1,
            };
            self.text.copy_within(from..from + gap, to);
            (from, to) = (from + gap + length, to + gap);
        }
        self.text.drain(to..from);
        self.plain = self.text.len().saturating_sub(LONGEST_ESCAPE).max(to);
    }

    fn search(&mut self, end: usize, evidence: &mut Evidence) {
        let (start, end) = (self.searched, end.max(self.searched));
        let input = Input::new(&self.text).span(start.saturating_sub(PHRASES.longest)..end);
        let (mut fed, mut repaired) = (start, Vec::new());
        for found in PHRASES.searcher.find_overlapping_iter(input).filter(|it| it.end() > start) {
            self.newlines += count_lines(&self.text[self.counted..found.end()]);
            self.counted = found.end();
            evidence.ras.feed_json(&self.text[fed..found.end()]);
            fed = found.end();

            // A progress bar ends its lines with a return alone.
            let (low, high) =
                (found.start().saturating_sub(BEFORE), self.text.len().min(fed + AFTER));
            let low = memrchr2(b'\n', b'\r', &self.text[low..fed]).map_or(low, |at| low + at + 1);
            let high = memchr2(b'\n', b'\r', &self.text[fed..high]).map_or(high, |at| fed + at);
            let text = as_text(&self.text[low..high], &mut repaired);
            let line = Line::new(self.newlines + 1, text, found.start() - low..fed - low);
            PHRASES.rules[found.pattern()].apply(evidence, &line);
        }
        evidence.ras.feed_json(&self.text[fed..end]);
        self.newlines += count_lines(&self.text[self.counted..end]);
        (self.searched, self.counted) = (end, end);
    }

    fn slide(&mut self) {
        let done = self.searched.saturating_sub(BEFORE + PHRASES.longest);
        self.text.drain(..done);
        for position in [&mut self.plain, &mut self.searched, &mut self.counted] {
            *position -= done;
        }
    }
}

fn count_lines(text: &[u8]) -> u64 {
    memchr_iter(b'\n', text).count() as u64
}

/// Replaces invalid bytes one for one, so that positions hold.
fn as_text<'a>(bytes: &'a [u8], repaired: &'a mut Vec<u8>) -> &'a str {
    str::from_utf8(bytes).unwrap_or_else(|_| {
        repaired.clear();
        for chunk in bytes.utf8_chunks() {
            repaired.extend(chunk.valid().bytes().chain(chunk.invalid().iter().map(|_| b'?')));
        }
        str::from_utf8(repaired).unwrap_or_default()
    })
}
