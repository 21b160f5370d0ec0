//! Releases text as tokens arrive.
//!
//! What a token releases depends only on the tokens before it, so a resumed request gets back to
//! where it was by pushing them again.

use std::mem;
use std::sync::Arc;

use anyhow::{Result, anyhow};
use tokenizers::Tokenizer;

/// What the bytes of an unfinished character decode to.
const UNFINISHED: char = char::REPLACEMENT_CHARACTER;

pub struct Detokenizer {
    tokenizer: Arc<Tokenizer>,
    /// The newest tokens. A token cannot be decoded alone: it may hold part of a character, and
    /// some decoders drop the space that a text begins with.
    window: Vec<u32>,
    /// How many of them are only context.
    context: usize,
    /// How many bytes of the window's text have been taken.
    taken: usize,
    stops: Vec<String>,
    /// Text that may turn out to begin a stop string.
    held: String,
}

#[derive(Debug, PartialEq)]
pub struct Released {
    pub text: String,
    /// A stop string followed the text.
    pub stopped: bool,
}

impl Detokenizer {
    pub fn new(tokenizer: Arc<Tokenizer>, prompt: &[u32], mut stops: Vec<String>) -> Result<Self> {
        stops.retain(|stop| !stop.is_empty());
        let (window, held) = (Vec::new(), String::new());
        let mut this = Self { tokenizer, window, context: 0, taken: 0, stops, held };
        for length in 1..=prompt.len().min(char::MAX_LEN_UTF8) {
            let tail = &prompt[prompt.len() - length..];
            let text = this.decode(tail)?;
            if !text.is_empty() && !text.contains(UNFINISHED) {
                (this.window, this.context, this.taken) = (tail.to_vec(), length, text.len());
                break;
            }
        }
        Ok(this)
    }

    pub fn push(&mut self, token: u32) -> Result<Released> {
        self.window.push(token);
        let text = self.decode(&self.window)?;
        let whole = text.trim_end_matches(UNFINISHED);
        if self.take(whole) && whole.len() == text.len() {
            self.window.drain(..self.context);
            self.context = self.window.len();
            self.taken = self.decode(&self.window)?.len();
        }
        let could_stop = |rest: &str| self.stops.iter().any(|stop| stop.starts_with(rest));
        let mut starts = self.held.char_indices().map(|(start, _)| start);
        let certain = starts.find(|&start| could_stop(&self.held[start..]));
        Ok(self.release(certain.unwrap_or(self.held.len())))
    }

    /// Releases all that is left, after pushing `last` if it is to be shown.
    pub fn finish(&mut self, last: Option<u32>) -> Result<Released> {
        self.window.extend(last);
        self.take(&self.decode(&self.window)?);
        Ok(self.release(self.held.len()))
    }

    /// Holds what is new in the window's `text`, and says whether there was any.
    fn take(&mut self, text: &str) -> bool {
        let new = &text[text.ceil_char_boundary(self.taken)..];
        self.held.push_str(new);
        self.taken = self.taken.max(text.len());
        !new.is_empty()
    }

    /// Releases up to the first stop string, or else the first `certain` bytes.
    fn release(&mut self, certain: usize) -> Released {
        let stop = self.stops.iter().filter_map(|stop| self.held.find(stop)).min();
        let rest = self.held.split_off(stop.unwrap_or(certain));
        Released { text: mem::replace(&mut self.held, rest), stopped: stop.is_some() }
    }

    fn decode(&self, tokens: &[u32]) -> Result<String> {
        self.tokenizer.decode(tokens, true).map_err(|error| anyhow!(error))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{END_TOKEN, tiny_tokenizer};

    /// What each token of `text` releases after the prompt "Hi", and whether a stop came.
    fn pieces(text: &str, stops: &[&str]) -> (Vec<String>, bool) {
        let tokenizer = Arc::new(tiny_tokenizer());
        let encode = |text| tokenizer.encode(text, false).unwrap().get_ids().to_vec();
        let stops = stops.iter().map(|stop| stop.to_string()).collect();
        let mut detokenizer = Detokenizer::new(tokenizer.clone(), &encode("Hi"), stops).unwrap();
        let mut pieces = Vec::new();
        for token in encode(text) {
            let released = detokenizer.push(token).unwrap();
            pieces.push(released.text);
            if released.stopped {
                return (pieces, true);
            }
        }
        pieces.push(detokenizer.finish(None).unwrap().text);
        (pieces, false)
    }

    #[test]
    fn a_character_is_released_once_all_its_bytes_have_come() {
        assert_eq!(pieces("你好!", &[]).0, ["", "", "你", "", "", "好", "!", ""]);
    }

    #[test]
    fn a_leading_space_is_kept_after_the_prompt_and_after_a_special_token() {
        assert_eq!(pieces(" a<end> b", &[]).0.concat(), " a b");
    }

    #[test]
    fn no_part_of_a_stop_string_is_released() {
        let (released, stopped) = pieces("a世界。b", &["", "b", "界。"]);
        assert_eq!((released.concat().as_str(), stopped), ("a世", true));
        assert_eq!(pieces("aaab", &["aab"]), (["", "", "a", ""].map(String::from).into(), true));
    }

    #[test]
    fn what_only_began_like_a_stop_string_is_released_after_all() {
        assert_eq!(pieces("STEM ST", &["STOP"]).0, ["", "", "STE", "M", " ", "", "", "ST"]);
    }

    #[test]
    fn an_unfinished_character_at_the_end_is_shown_as_such() {
        let mut detokenizer =
            Detokenizer::new(tiny_tokenizer().into(), &[END_TOKEN], vec![]).unwrap();
        assert_eq!(detokenizer.finish(Some(0xe4)).unwrap().text, "\u{fffd}");
    }
}
