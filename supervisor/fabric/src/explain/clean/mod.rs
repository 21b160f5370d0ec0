//! Undoes what terminals, mail and web pages do to a log: colours, no-break spaces and wrapped
//! lines. No rule has to allow for any of them.

mod wrapping;

use std::borrow::Cow;
use std::io::{self, Read};

use memchr::{memchr3, memrchr_iter};

use super::line::has_log_prefix;

const BLOCK_BYTES: u64 = 256 << 10;
/// How far from a block's end the start of a message is looked for.
const MAX_HELD_BYTES: usize = 4 << 10;
const ESCAPE: u8 = 0x1b;
const MAX_ESCAPE_BYTES: usize = 32;
const NO_BREAK_SPACES: [&str; 2] = ["\u{a0}", "\u{202f}"];

/// Reads a log in blocks, and cleans each.
pub struct Cleaner<R> {
    source: R,
    /// What has been read and not yet cleaned.
    raw: Vec<u8>,
    /// The last block without its colours. It is kept for its capacity.
    plain: Vec<u8>,
}

impl<R: Read> Cleaner<R> {
    pub fn new(source: R) -> Self {
        Self { source, raw: Vec::new(), plain: Vec::new() }
    }

    /// Appends the next block to `text`, and returns whether more may follow. What was read before
    /// an error is appended too, and the last line always gets its end.
    pub fn read_block(&mut self, text: &mut Vec<u8>) -> io::Result<bool> {
        let read = self.source.by_ref().take(BLOCK_BYTES).read_to_end(&mut self.raw);
        let has_more = matches!(read, Ok(length) if length as u64 == BLOCK_BYTES);
        let end = if has_more { safe_end(&self.raw) } else { self.raw.len() };
        self.plain.clear();
        clean_characters(&self.raw[..end], &mut self.plain);
        if !has_more && self.plain.last().or(text.last()).is_some_and(|&last| last != b'\n') {
            self.plain.push(b'\n');
        }
        wrapping::join_lines(&self.plain, text);
        self.raw.drain(..end);
        read.map(|_| has_more)
    }
}

/// Cleans one line that comes straight from its program, and so is not wrapped.
pub fn line(text: &str) -> Cow<'_, str> {
    if find_special(text.as_bytes()).is_none() {
        return text.into();
    }
    let mut plain = Vec::new();
    clean_characters(text.as_bytes(), &mut plain);
    String::from_utf8_lossy(&plain).into_owned().into()
}

/// Where a full block can end without cutting a message, or else a line, a colour or a character.
fn safe_end(block: &[u8]) -> usize {
    let (held, last) = (block.len() - MAX_HELD_BYTES, block.len() - MAX_ESCAPE_BYTES);
    let line_starts = || memrchr_iter(b'\n', &block[held..]).map(|at| held + at + 1);
    let message = line_starts().find(|&at| has_log_prefix(&block[at..]));
    message.or(line_starts().next()).unwrap_or_else(|| {
        let escape = block[last..].iter().rposition(|&byte| byte == ESCAPE);
        let character = block[last..].iter().rposition(|&byte| starts_character(byte));
        last + escape.or(character).unwrap_or(0)
    })
}

/// The position of the first byte that may start a colour or end a no-break space. The spaces'
/// first bytes are no use here, since every progress bar is full of them.
fn find_special(text: &[u8]) -> Option<usize> {
    memchr3(ESCAPE, 0xa0, 0xaf, text)
}

/// Appends `raw` to `plain` without colours, and with ordinary spaces for no-break ones.
fn clean_characters(mut raw: &[u8], plain: &mut Vec<u8>) {
    while let Some(at) = find_special(raw) {
        if raw[at] == ESCAPE {
            plain.extend_from_slice(&raw[..at]);
            raw = &raw[at + escape_length(&raw[at..])..];
        } else {
            let (piece, rest) = raw.split_at(at + 1);
            match NO_BREAK_SPACES.iter().find_map(|it| piece.strip_suffix(it.as_bytes())) {
                Some(start) => plain.extend(start.iter().chain(b" ")),
                None => plain.extend_from_slice(piece),
            }
            raw = rest;
        }
    }
    plain.extend_from_slice(raw);
}

fn escape_length(code: &[u8]) -> usize {
    let is_final = |byte: &u8| !(b'0'..=b'?').contains(byte);
    match code.iter().take(MAX_ESCAPE_BYTES).skip(2).position(is_final) {
        Some(end) if code[1] == b'[' && code[end + 2].is_ascii_alphabetic() => end + 3,
        _ => 1,
    }
}

/// Whether a byte of UTF-8 is the first of its character.
fn starts_character(byte: u8) -> bool {
    !(0x80..0xc0).contains(&byte)
}
