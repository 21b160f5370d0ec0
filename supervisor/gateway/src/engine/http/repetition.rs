//! Notices that an answer repeats one token, or a cycle of up to three.
//!
//! Engines put any number of tokens into a chunk and may give no ids, so this goes by the text.

use tokio::time::Instant;

use super::chunk::Delta;

/// How many tokens are judged together.
pub const WINDOW_TOKENS: u32 = 16;
const MIN_REPEATS: usize = 3;
const MAX_CYCLE_BYTES: usize = 128;
/// What stands for a token without text. The token that a broken model picks is often the
/// vocabulary's first, which may be a special one that the engine does not print.
const NO_TEXT: u8 = 0;

/// Follows the output of one attempt.
#[derive(Default)]
pub struct Repetition {
    window: Vec<u8>,
    window_tokens: u32,
    window_began: Option<Instant>,
    /// The repetition that the output was in at the end of the last window.
    pub current: Option<Loop>,
    /// When the last whole window without repetition began.
    pub varied_at: Option<Instant>,
}

/// A stretch of output that only repeats itself.
#[derive(Clone)]
pub struct Loop {
    pub noticed_at: Instant,
    pub tokens: u32,
    cycle: Vec<u8>,
}

impl Repetition {
    /// Adds a chunk, by which the engine's count has grown by `tokens`.
    pub fn add(&mut self, delta: &Delta, tokens: u32) {
        self.window_began.get_or_insert_with(Instant::now);
        let arguments = delta.calls.iter().filter_map(|call| call.function.arguments.as_ref());
        for text in [&delta.reasoning, &delta.text].into_iter().chain(arguments) {
            self.window.extend(text.as_bytes());
        }
        if delta.is_empty() {
            self.window.extend((0..tokens.min(WINDOW_TOKENS)).map(|_| NO_TEXT));
        }
        self.window_tokens =
            self.window_tokens.saturating_add(tokens.max((!delta.is_empty()).into()));
        if self.window_tokens >= WINDOW_TOKENS {
            self.judge();
            let began = self.window_began.take();
            self.varied_at = began.filter(|_| self.current.is_none()).or(self.varied_at);
        }
    }

    /// The repetition in which the output has ended, if any. Half a window is enough to tell.
    pub fn finish(&mut self) -> Option<&Loop> {
        if self.window_tokens >= WINDOW_TOKENS / 2 {
            self.judge();
        }
        self.current.as_ref()
    }

    fn judge(&mut self) {
        let (noticed_at, before) =
            self.current.take().map_or((Instant::now(), 0), |it| (it.noticed_at, it.tokens));
        let tokens = before.saturating_add(std::mem::take(&mut self.window_tokens));
        // The first token comes from the prefill, and is right if only decoding is broken.
        let cycle = cycle_of(&self.window[self.window.len() / 3..]);
        self.current = cycle.map(|cycle| Loop { noticed_at, tokens, cycle: cycle.into() });
        self.window.clear();
    }
}

impl Loop {
    /// Whether `text` ends in this repetition, however briefly, or at length in any other.
    pub fn may_end(&self, text: &str) -> bool {
        const LONG_BYTES: usize = 48;
        let tail = |bytes| &text.as_bytes()[text.len().saturating_sub(bytes)..];
        let (last, twice) = (tail(self.cycle.len()), self.cycle.repeat(2));
        !last.is_empty() && twice.windows(last.len()).any(|it| it == last)
            || text.len() >= LONG_BYTES && cycle_of(tail(LONG_BYTES)).is_some()
    }

    /// What is repeated, in words for an incident.
    pub fn describe(&self) -> String {
        match &self.cycle[..] {
            [NO_TEXT] => "a token that has no text".into(),
            cycle => format!("{:?}", String::from_utf8_lossy(cycle)),
        }
    }
}

/// The shortest run of bytes of which `text` is only repeats.
fn cycle_of(text: &[u8]) -> Option<&[u8]> {
    let mut lengths = 1..=MAX_CYCLE_BYTES.min(text.len() / MIN_REPEATS);
    lengths.find(|&length| text.starts_with(&text[length..])).map(|length| &text[..length])
}

#[cfg(test)]
mod tests {
    use super::*;

    /// What is repeated at the end of `start` and then `cycle`, in chunks of `size` tokens.
    fn repeated(start: &[&str], cycle: &[&str], size: usize) -> Option<Loop> {
        let tokens = start.iter().chain(cycle.iter().cycle()).take(WINDOW_TOKENS as usize);
        let mut repetition = Repetition::default();
        for chunk in tokens.copied().collect::<Vec<_>>().chunks(size) {
            repetition.add(&Delta { text: chunk.concat(), ..Delta::default() }, chunk.len() as u32);
        }
        repetition.finish().cloned()
    }

    #[test]
    fn a_short_cycle_is_found_after_a_right_first_token_however_it_is_chunked() {
        for cycle in [&["!"][..], &[" again"], &["的"], &["\n"], &[""], &[" a", " b", " c"]] {
            for size in [1, 3] {
                assert!(repeated(&[" 4"], cycle, size).is_some(), "{cycle:?} in chunks of {size}");
            }
        }
    }

    #[test]
    fn counting_and_prose_are_no_repetition() {
        let prose = "It| was| the| best| of| times|,| it| was| the| worst| of| times|,| it| was";
        for text in [prose, " 4|,| 5|,| 6|,| 7|,| 8|,| 9|,| 1|0|,| 1"] {
            assert!(repeated(&text.split('|').collect::<Vec<_>>(), &[], 1).is_none(), "{text}");
        }
    }

    #[test]
    fn text_that_has_only_begun_to_repeat_is_told_from_text_that_has_not() {
        let garbage = repeated(&[], &["ab"], 1).unwrap();
        for (text, is_garbage) in [("One ab", true), ("One aba", true), ("One", false), ("", false)]
        {
            assert_eq!(garbage.may_end(text), is_garbage, "{text}");
        }
        assert!(garbage.may_end(&"?".repeat(50)));
    }
}
