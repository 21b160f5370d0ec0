//! The handle through which a generation adds to its answer. Every piece passes through here, and
//! so is in the journal before a client can read it.

use std::sync::atomic::{AtomicBool, AtomicU32, AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock};

use tokio::sync::{OwnedSemaphorePermit, Semaphore, watch};

use crate::Gateway;
use crate::answer_registry::Answer;
use crate::api::{Request, Result};
use crate::journal::EntryName;
use crate::transcript::{Choice, Piece, Transcript};

/// Writes one answer, and keeps what its attempts share across engine restarts.
pub struct AnswerWriter {
    pub gateway: Arc<Gateway>,
    pub name: EntryName,
    pub answer: watch::Sender<Answer>,
    /// The highest token count that each choice has reached, including held-back tokens that were
    /// lost.
    token_peaks: Vec<AtomicU32>,
    /// Whether the gateway has broken off an attempt at each choice.
    were_interrupted: Vec<AtomicBool>,
    progress: watch::Sender<()>,
    /// About how many bytes the engines have given for all choices.
    size: AtomicUsize,
    prompt_ids: Vec<OnceLock<Arc<[u32]>>>,
    /// Lets one choice at a time hold a copy of the request.
    turn: Arc<Semaphore>,
}

impl AnswerWriter {
    pub fn new(gateway: Arc<Gateway>, name: EntryName, answer: watch::Sender<Answer>) -> Self {
        let token_peaks: Vec<_> =
            answer.borrow().transcript.choices().iter().map(|it| it.tokens.into()).collect();
        Self {
            gateway,
            name,
            answer,
            progress: watch::Sender::new(()),
            size: AtomicUsize::new(0),
            prompt_ids: vec![OnceLock::new(); token_peaks.len()],
            turn: Arc::new(Semaphore::new(1)),
            were_interrupted: token_peaks.iter().map(|_| AtomicBool::new(false)).collect(),
            token_peaks,
        }
    }

    pub fn answer(&self) -> watch::Ref<'_, Answer> {
        self.answer.borrow()
    }

    /// A copy of what one choice has so far.
    pub fn choice(&self, index: usize) -> Choice {
        self.answer().transcript.choices()[index].clone()
    }

    /// A receiver that changes whenever a choice gets further than it has ever been.
    pub fn progress(&self) -> watch::Receiver<()> {
        self.progress.subscribe()
    }

    /// Where the token ids of one of the request's prompts are kept for a restart.
    pub fn prompt_ids(&self, prompt: usize) -> &OnceLock<Arc<[u32]>> {
        &self.prompt_ids[prompt]
    }

    /// Runs `work` on a blocking thread, for one choice at a time. The next choice waits until the
    /// returned permit is dropped, or the request would be in memory once for each choice.
    pub async fn run_exclusive<T: Send + 'static>(
        &self,
        request: &Arc<Request>,
        work: impl FnOnce(&Request) -> Result<T> + Send + 'static,
    ) -> Result<(T, OwnedSemaphorePermit)> {
        let turn = self.turn.clone().acquire_owned().await.expect("the semaphore is never closed");
        let (pool, request) = (self.gateway.pools.for_body(request.body.size()), request.clone());
        pool.run(move || Ok((work(&request)?, turn))).await
    }

    /// Counts `bytes` against the bound on an answer's size, and says whether they fit. The bound
    /// ends an answer that an engine would never end.
    pub fn has_room_for(&self, bytes: usize) -> bool {
        self.size.fetch_add(bytes, Ordering::Relaxed) + bytes <= self.gateway.limits.answer_bytes
    }

    /// Records that an engine has accepted the request, and under which model's name.
    pub fn mark_accepted(&self, model: &str) {
        self.answer.send_modify(|answer| {
            answer.is_accepted = true;
            answer.transcript.head.model = model.into();
        });
    }

    /// Notes tokens that were generated, whether or not they can be recorded yet.
    pub fn note_tokens(&self, epoch: u64, choice: usize, tokens: u32) {
        let before = self.token_peaks[choice].fetch_max(tokens, Ordering::Relaxed);
        if before < tokens {
            self.gateway.tokens.fetch_add((tokens - before).into(), Ordering::Relaxed);
            self.progress.send_replace(());
            self.gateway.upstream.saw_token(epoch);
        }
    }

    /// Allows the gateway to break off an attempt at a choice, but only once, since a choice that
    /// is held back would otherwise start over for ever.
    pub fn may_interrupt(&self, choice: usize) -> bool {
        !self.were_interrupted[choice].swap(true, Ordering::Relaxed)
    }

    /// Empties the journal entry, so that no later request replays or continues the answer so far.
    pub fn discard_entry(&self) {
        self.gateway.journal.open_entry(&self.name, 0);
    }

    /// Empties the transcript unless a client may have been sent a part of it, and says whether it
    /// did. Call [`Self::discard_entry`] first.
    pub fn begin_anew(&self) -> bool {
        self.answer.send_if_modified(|answer| {
            let is_unread = !*answer.has_been_read.get_mut();
            if is_unread {
                answer.transcript = Transcript::new(answer.transcript.head.clone());
                self.token_peaks.iter().for_each(|peak| peak.store(0, Ordering::Relaxed));
                self.size.store(0, Ordering::Relaxed);
            }
            is_unread
        })
    }

    /// Appends a piece to the journal and then to the transcript, which wakes its clients.
    pub fn record(&self, piece: Piece) {
        let journal = |lines: &[u8]| self.gateway.journal.append(&self.name, lines);
        self.answer.send_modify(|answer| answer.transcript.push(piece, journal));
    }
}
