//! All that has been generated for one request, and its form in the journal: a line of JSON for the
//! head, then one for each token.

use ringkeeper_proto::engine::{self, finish};
use serde::{Deserialize, Serialize};

const VERSION: u32 = 1;

/// What a repeated request needs in order to get the same answer. The prompt is not among it,
/// since the repetition brings that.
#[derive(Clone, Serialize, Deserialize)]
pub struct Head {
    pub id: String,
    /// In Unix seconds.
    pub created: u64,
    /// A hash of the prompt and the settings.
    pub fingerprint: String,
    pub seed: u64,
    /// Empty until an engine has taken the request.
    pub model: String,
}

#[derive(Serialize, Deserialize)]
struct FirstLine {
    version: u32,
    #[serde(flatten)]
    head: Head,
}

#[derive(Serialize, Deserialize)]
pub struct Piece {
    pub token: u32,
    pub text: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub finish: Option<Finish>,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Finish {
    pub reason: Reason,
    pub prompt_tokens: u32,
    /// Of the prompt and then of the answer, as the last engine found them.
    pub cached_tokens: u32,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Reason {
    Stop,
    Length,
}

pub struct Transcript {
    pub head: Head,
    tokens: Vec<u32>,
    text: String,
    /// Where each token's text ends.
    ends: Vec<usize>,
    finish: Option<Finish>,
}

impl Transcript {
    pub fn new(head: Head) -> Self {
        Self { head, tokens: Vec::new(), text: String::new(), ends: Vec::new(), finish: None }
    }

    /// Reads a journal entry up to its first torn or damaged line, and says how many bytes were
    /// sound. `None` if they hold no token, or are of another version.
    pub fn read(entry: &[u8]) -> Option<(Self, usize)> {
        let mut lines =
            entry.split_inclusive(|&byte| byte == b'\n').filter(|line| line.ends_with(b"\n"));
        let first = lines.next()?;
        let FirstLine { version: VERSION, head } = serde_json::from_slice(first).ok()? else {
            return None;
        };
        let (mut transcript, mut sound) = (Self::new(head), first.len());
        for line in lines {
            let Ok(piece) = serde_json::from_slice(line) else { break };
            transcript.push(piece);
            sound += line.len();
        }
        (!transcript.tokens.is_empty()).then_some((transcript, sound))
    }

    /// What the journal must gain before `piece` is pushed.
    pub fn lines_for(&self, piece: &Piece) -> Vec<u8> {
        let mut lines = Vec::new();
        if self.tokens.is_empty() {
            write_line(&mut lines, &FirstLine { version: VERSION, head: self.head.clone() });
        }
        write_line(&mut lines, piece);
        lines
    }

    pub fn push(&mut self, piece: Piece) {
        self.tokens.push(piece.token);
        self.text.push_str(&piece.text);
        self.ends.push(self.text.len());
        self.finish = piece.finish;
    }

    pub fn tokens(&self) -> &[u32] {
        &self.tokens
    }

    pub fn text(&self) -> &str {
        &self.text
    }

    /// The text that token number `index` released, which may be empty.
    pub fn text_of(&self, index: usize) -> Option<&str> {
        let end = *self.ends.get(index)?;
        Some(&self.text[index.checked_sub(1).map_or(0, |before| self.ends[before])..end])
    }

    pub fn finish(&self) -> Option<Finish> {
        self.finish
    }
}

fn write_line(lines: &mut Vec<u8>, value: &impl Serialize) {
    serde_json::to_writer(&mut *lines, value).expect("plain data can be written to memory");
    lines.push(b'\n');
}

impl From<engine::Piece> for Piece {
    fn from(engine::Piece { token, text, finish }: engine::Piece) -> Self {
        let finish = finish.map(|finish| Finish {
            reason: match finish.reason() {
                finish::Reason::Stop => Reason::Stop,
                finish::Reason::Length => Reason::Length,
            },
            prompt_tokens: finish.prompt_tokens,
            cached_tokens: finish.cached_tokens,
        });
        Self { token, text, finish }
    }
}
