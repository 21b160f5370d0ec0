//! Joins the lines of a message that a terminal or an editor has wrapped.
//!
//! Two signs tell a wrapped line from the end of a message: the break cuts a rule's phrase in two,
//! or the whole block is wrapped at one width and the next word had no room.

use std::mem;
use std::ops::{Range, RangeInclusive};

use memchr::memchr_iter;

use super::starts_character;
use crate::explain::line::has_log_prefix;
use crate::explain::rules::PHRASES;

/// How much of the text on each side of a line break is searched for a phrase that it cuts.
const MAX_PHRASE_BYTES: usize = 48;
/// How many of a block's lines are enough to tell how it was wrapped.
const SAMPLE_LINES: usize = 256;
/// The widths at which a whole log may have been wrapped.
const WIDTHS: RangeInclusive<usize> = 60..=300;

/// A line break that may be in the middle of a message.
struct Break<'a> {
    before: &'a [u8],
    after: &'a [u8],
}

/// What a wrapped line's break stands for.
#[derive(Clone, Copy)]
enum Separator {
    Nothing,
    /// One space, in place of all white space around the break.
    Space,
}

/// How a whole block was wrapped.
struct Wrapping {
    width: usize,
    /// Whether lines were cut at the last column, even within a word.
    cuts_words: bool,
}

/// Appends `text` to `joined` with each wrapped message on one line. The breaks that are taken out
/// follow that line, so all other lines keep their numbers.
pub fn join_lines(text: &[u8], joined: &mut Vec<u8>) {
    let lines = split_lines(text);
    let wrapping = Wrapping::detect(&lines[..lines.len().min(SAMPLE_LINES)]);
    let (mut removed_breaks, mut buffer) = (0, Vec::new());
    joined.extend_from_slice(lines[0]);
    for pair in lines.windows(2) {
        let separator = Break::between(pair).and_then(|it| {
            it.separator_in_phrase(&mut buffer).or_else(|| wrapping.as_ref()?.separator(&it))
        });
        match separator {
            Some(separator) => {
                separator.append(pair[1], joined);
                removed_breaks += 1;
            }
            None => {
                joined.resize(joined.len() + 1 + mem::take(&mut removed_breaks), b'\n');
                joined.extend_from_slice(pair[1]);
            }
        }
    }
    joined.resize(joined.len() + removed_breaks, b'\n');
}

/// The lines of a text without their ends, and then whatever follows the last end.
fn split_lines(text: &[u8]) -> Vec<&[u8]> {
    let mut start = 0;
    let mut lines: Vec<_> = memchr_iter(b'\n', text)
        .map(|end| &text[mem::replace(&mut start, end + 1)..end])
        .map(|line| line.strip_suffix(b"\r").unwrap_or(line))
        .collect();
    lines.push(&text[start..]);
    lines
}

impl Separator {
    /// Appends the next line of a message to `message`.
    fn append(self, line: &[u8], message: &mut Vec<u8>) {
        match self {
            Self::Nothing => message.extend_from_slice(line),
            Self::Space => {
                message.truncate(message.trim_ascii_end().len());
                message.push(b' ');
                message.extend_from_slice(line.trim_ascii_start());
            }
        }
    }
}

impl<'a> Break<'a> {
    /// The break between two lines. `None` if either is blank, or the second starts a message.
    fn between(pair: &[&'a [u8]]) -> Option<Self> {
        let (before, after) = (pair[0], pair[1]);
        let has_words = |line: &[u8]| !line.trim_ascii().is_empty();
        (!has_log_prefix(after) && has_words(before) && has_words(after))
            .then_some(Self { before, after })
    }

    /// The separator that restores a phrase which this break has cut in two.
    fn separator_in_phrase(&self, buffer: &mut Vec<u8>) -> Option<Separator> {
        let end = &self.before[self.before.len().saturating_sub(MAX_PHRASE_BYTES)..];
        let start = &self.after[..self.after.len().min(MAX_PHRASE_BYTES)];
        let middle = end.trim_ascii_end().len();
        [Separator::Space, Separator::Nothing].into_iter().find(|separator| {
            buffer.clear();
            buffer.extend_from_slice(end);
            separator.append(start, buffer);
            let mut is_cut = false;
            PHRASES.find(buffer, 0..middle, |Range { end, .. }, _| {
                is_cut |= end > middle && !buffer[middle..end].trim_ascii().is_empty();
            });
            is_cut
        })
    }

    /// Whether the second line reads as the rest of the first, and its first word had no room there.
    fn overflows(&self, width: usize) -> bool {
        // A cut just before a space leaves that space at the start of the next line.
        let mut words = self.after.strip_prefix(b" ").unwrap_or(self.after).split(|&it| it == b' ');
        let (first, second) = (words.next().unwrap_or_default(), words.next());
        let is_exception = first.ends_with(b":") && first.iter().any(u8::is_ascii_uppercase);
        let is_new_message = is_exception
            || first.first().is_none_or(|byte| b"\t#{$=*>|+".contains(byte))
            || first == b"Traceback"
            || second == Some(b"|")
            || self.before.get(..4) == self.after.get(..4);
        !is_new_message && columns(self.before) + 1 + columns(first) > width
    }
}

impl Wrapping {
    /// A block counts as wrapped if a good share of its lines run up to the same width.
    fn detect(lines: &[&[u8]]) -> Option<Self> {
        let breaks: Vec<_> = lines.windows(2).filter_map(Break::between).collect();
        let min_full_lines = (lines.len() / 8).max(2);
        (breaks.len() >= min_full_lines).then_some(())?;
        let mut widths: Vec<_> = lines.iter().map(|it| columns(it)).collect();
        widths.sort_unstable();
        // Whoever pasted the log may have put a quotation mark before its first line.
        let [.., next, widest] = widths[..] else { return None };
        let width = if widest <= next + 1 { next } else { widest };
        WIDTHS.contains(&width).then_some(())?;
        let full: Vec<_> = breaks.iter().filter(|it| it.overflows(width)).collect();
        // A line that was cut after a space may have lost that space since.
        let flush = full.iter().filter(|it| columns(it.before) + 1 >= width).count();
        let cuts_words = flush * 10 >= full.len() * 9;
        (full.len() >= min_full_lines).then_some(Self { width, cuts_words })
    }

    fn separator(&self, it: &Break) -> Option<Separator> {
        it.overflows(self.width).then_some(())?;
        match (self.cuts_words, self.width.saturating_sub(columns(it.before))) {
            (true, 0) => Some(Separator::Nothing),
            (true, 1) | (false, _) => Some(Separator::Space),
            (true, _) => None,
        }
    }
}

/// The number of characters in a line of UTF-8, without the spaces that a terminal pads it with.
fn columns(line: &[u8]) -> usize {
    line.trim_ascii_end().iter().filter(|&&it| starts_character(it)).count()
}
