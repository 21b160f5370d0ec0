//! One request to the engine, from its continuation to its last piece.

use super::Link;
use super::chunk::{Chunk, Counts};
use super::continuation::Continuation;
use super::gate::Gate;
use crate::api::Ask;
use crate::draft::Draft;
use crate::engine::{Engine, Setback};
use crate::transcript::{Finish, Piece, Reason};

impl Link {
    pub async fn attempt(
        &self,
        engine: &Engine,
        ask: &Ask,
        draft: &Draft<'_>,
        choice: usize,
    ) -> Result<(), Setback> {
        let Continuation { path, request, given_tokens, is_spent, rules } =
            Continuation::of(ask, choice, &draft.choice(choice), self.family)?;
        let knows_prompt = draft.choice(choice).prompt_tokens.is_some();
        let (gate, counts) = (Gate::new(rules), Counts::default());
        let mut tally = Tally { draft, choice, given_tokens, knows_prompt, counts };
        if is_spent {
            tally.finish(gate, Reason::Length);
            return Ok(());
        }

        let model = engine.models.name_for(&ask.model);
        let request = request.with("model", model).to_bytes();
        let mut events = self.client.post_for_events(path, request).await?;
        draft.taken_by(model);
        let (mut gate, mut reason) = (gate, None);
        // The usage follows the reason, and a stream that ends well may still not be whole.
        while let Some(data) = events.next().await.filter(|data| *data != b"[DONE]") {
            let (delta, ending) = Chunk::parse(data)?.read(&mut tally.counts)?;
            engine.activity.note_sign();
            draft.reached(engine.epoch, choice, tally.tokens());
            gate.add(delta);
            reason = reason.or(ending);
            if gate.stop().is_some() {
                reason = Some(Reason::Stop);
                break;
            }
            // What comes with the reason goes with it, or the answer might be continued past its end.
            if let Some(piece) = reason.is_none().then(|| gate.release()).flatten() {
                tally.record(piece);
            }
        }
        let cut = || Setback::Failed("it ended the stream before the answer".into());
        tally.finish(gate, reason.ok_or_else(cut)?);
        self.slots.note_use();
        Ok(())
    }
}

/// Puts an attempt's counts in terms of the client's request.
struct Tally<'a> {
    draft: &'a Draft<'a>,
    choice: usize,
    /// The tokens of the answer that the engine takes for a part of the prompt.
    given_tokens: u32,
    knows_prompt: bool,
    counts: Counts,
}

impl Tally<'_> {
    fn tokens(&self) -> u32 {
        self.given_tokens.saturating_add(self.counts.generated)
    }

    fn record(&mut self, piece: Piece) {
        let prompt = self.counts.prompt.filter(|_| !self.knows_prompt);
        let prompt_tokens = prompt.map(|prompt| prompt.saturating_sub(self.given_tokens));
        self.knows_prompt |= prompt.is_some();
        self.draft.record(Piece {
            choice: self.choice,
            tokens: self.tokens(),
            prompt_tokens,
            ..piece
        });
    }

    fn finish(&mut self, gate: Gate, reason: Reason) {
        let stop = gate.stop().map(str::to_owned);
        let (piece, reason) = gate.finish(reason);
        let finish = Some(Finish { reason, stop, cached_tokens: self.counts.cached });
        self.record(Piece { finish, ..piece });
    }
}
