//! An answer as its generation sees it: the only way in which anything reaches a transcript.

use std::sync::atomic::{AtomicU32, Ordering};

use tokio::sync::watch;

use crate::Gateway;
use crate::answers::Answer;
use crate::journal::Name;
use crate::transcript::{Choice, Piece};

pub struct Draft<'a> {
    gateway: &'a Gateway,
    name: &'a Name,
    answer: &'a watch::Sender<Answer>,
    /// The most tokens that each choice has had, those that were held back and lost included.
    furthest: Vec<AtomicU32>,
    advances: watch::Sender<()>,
}

impl<'a> Draft<'a> {
    pub fn new(gateway: &'a Gateway, name: &'a Name, answer: &'a watch::Sender<Answer>) -> Self {
        let furthest =
            answer.borrow().transcript.choices().iter().map(|it| it.tokens.into()).collect();
        Self { gateway, name, answer, furthest, advances: watch::Sender::new(()) }
    }

    pub fn answer(&self) -> watch::Ref<'_, Answer> {
        self.answer.borrow()
    }

    pub fn choice(&self, index: usize) -> Choice {
        self.answer().transcript.choices()[index].clone()
    }

    /// Changes whenever a choice gets further than it has ever been.
    pub fn advances(&self) -> watch::Receiver<()> {
        self.advances.subscribe()
    }

    pub fn taken_by(&self, model: &str) {
        self.answer.send_modify(|answer| {
            answer.is_taken = true;
            answer.transcript.head.model = model.into();
        });
    }

    /// Notes tokens that were generated, whether or not they can be recorded yet.
    pub fn reached(&self, epoch: u64, choice: usize, tokens: u32) {
        let before = self.furthest[choice].fetch_max(tokens, Ordering::Relaxed);
        if before < tokens {
            self.gateway.tokens.fetch_add((tokens - before).into(), Ordering::Relaxed);
            self.advances.send_replace(());
            self.gateway.upstream.saw_token(epoch);
        }
    }

    pub fn record(&self, piece: Piece) {
        let journal = |lines: &[u8]| self.gateway.journal.append(self.name, lines);
        self.answer.send_modify(|answer| answer.transcript.push(piece, journal));
    }
}
