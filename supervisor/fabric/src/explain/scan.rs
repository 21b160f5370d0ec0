//! Streams text past all the rules' phrases at once. Lines that hold none are only counted.

use std::io::Read;
use std::mem;
use std::ops::Range;

use memchr::{memchr_iter, memchr2, memrchr2};

use super::ReadError;
use super::clean::Cleaner;
use super::evidence::Evidence;
use super::line::Line;
use super::rules::PHRASES;

/// A rule sees only `BEFORE` bytes before its phrase and `AFTER` bytes after, so no line is too
/// long.
const BEFORE: usize = 1 << 10;
const AFTER: usize = 4 << 10;

/// The part of the text that is in memory. All positions are within it.
#[derive(Default)]
struct Window {
    text: Vec<u8>,
    /// Phrases have been found up to here.
    searched: usize,
    /// How many lines end in all the text before `searched`.
    newlines: u64,
}

pub fn scan(source: impl Read, evidence: &mut Evidence) -> Result<u64, ReadError> {
    let (mut cleaner, mut window) = (Cleaner::new(source), Window::default());
    loop {
        let read = cleaner.read_block(&mut window.text);
        let is_last = !matches!(read, Ok(true));
        window.search(window.text.len().saturating_sub(if is_last { 0 } else { AFTER }), evidence);
        if is_last {
            let lines = window.newlines;
            evidence.part().end = Some(lines);
            return read.map(|_| lines).map_err(|error| ReadError { lines, error });
        }
        window.slide();
    }
}

pub fn scan_line(number: u64, text: &str, evidence: &mut Evidence) {
    PHRASES.find(text.as_bytes(), 0..text.len(), |phrase, rule| {
        rule.apply(evidence, &Line::new(number, text, phrase));
    });
}

impl Window {
    fn search(&mut self, end: usize, evidence: &mut Evidence) {
        let Self { text, searched, newlines, .. } = self;
        let (starts, mut repaired) = (*searched..end.max(*searched), Vec::new());
        let mut advance = |to: usize, evidence: &mut Evidence| {
            let passed = &text[mem::replace(searched, to)..to];
            evidence.ras.feed_json(passed);
            *newlines += memchr_iter(b'\n', passed).count() as u64;
            *newlines + 1
        };
        PHRASES.find(text, starts.clone(), |Range { start, end }, rule| {
            let number = advance(start, evidence);
            // A progress bar ends its lines with a return alone.
            let (low, high) = (start.saturating_sub(BEFORE), text.len().min(start + AFTER));
            let low = memrchr2(b'\n', b'\r', &text[low..start]).map_or(low, |at| low + at + 1);
            let high = memchr2(b'\n', b'\r', &text[end..high]).map_or(high, |at| end + at);
            let line = as_text(&text[low..high], &mut repaired);
            rule.apply(evidence, &Line::new(number, line, start - low..end - low));
        });
        advance(starts.end, evidence);
    }

    fn slide(&mut self) {
        let done = self.searched.saturating_sub(BEFORE);
        self.text.drain(..done);
        self.searched -= done;
    }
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
