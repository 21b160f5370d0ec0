//! Hands the store one commit at a time, in the background, so that a slow store deafens nobody.

use std::future::pending;
use std::pin::Pin;
use std::time::{Duration, Instant};

use ringkeeper_core::Commit;
use tokio::sync::oneshot;

use crate::store::{Store, StoreError, Term};

const RETRY_AFTER: Duration = Duration::from_millis(250);

type Waiter = oneshot::Sender<Result<(), String>>;

pub(crate) struct Committer {
    store: Store,
    term: Term,
    flight: Option<Flight>,
    /// Waiting for changes that no commit carries yet.
    waiters: Vec<Waiter>,
    /// Why the last commit failed, and when.
    failure: Option<(String, Instant)>,
}

struct Flight {
    commit: Commit,
    outcome: Pin<Box<dyn Future<Output = Result<(), StoreError>> + Send>>,
    waiters: Vec<Waiter>,
}

impl Committer {
    pub fn new(store: Store, term: Term) -> Self {
        Self { store, term, flight: None, waiters: Vec::new(), failure: None }
    }

    pub fn error(&self) -> Option<String> {
        self.failure.as_ref().map(|(error, _)| error.clone())
    }

    pub fn is_busy(&self) -> bool {
        self.flight.is_some()
    }

    /// Answers once all that was decided before the next offer is stored, or could not be.
    pub fn confirmation(&mut self) -> oneshot::Receiver<Result<(), String>> {
        let (waiter, confirmation) = oneshot::channel();
        self.waiters.retain(|waiter| !waiter.is_closed());
        self.waiters.push(waiter);
        confirmation
    }

    /// Takes all that is unsaved. What it cannot begin now is offered again by a later step.
    pub fn offer(&mut self, unsaved: Option<Commit>) {
        let is_resting = self.failure.as_ref().is_some_and(|(_, at)| at.elapsed() < RETRY_AFTER);
        match unsaved {
            _ if self.is_busy() || is_resting => {}
            None => self.waiters.drain(..).for_each(|waiter| drop(waiter.send(Ok(())))),
            Some(commit) => {
                let outcome = Box::pin(self.store.commit(self.term, commit.clone()));
                self.flight =
                    Some(Flight { commit, outcome, waiters: std::mem::take(&mut self.waiters) });
            }
        }
    }

    /// Waits for the commit in flight. Safe to cancel.
    pub async fn landed(&mut self) -> Result<Commit, StoreError> {
        let Some(flight) = &mut self.flight else { return pending().await };
        let outcome = flight.outcome.as_mut().await;
        let Flight { commit, waiters, .. } = self.flight.take().expect("it was just awaited");
        let error = outcome.as_ref().err().map(StoreError::to_string);
        for waiter in waiters {
            let _ = waiter.send(error.clone().map_or(Ok(()), Err));
        }
        match (&self.failure, &error) {
            (None, Some(error)) => {
                tracing::error!("{error}; jobs go on, but nothing can be started")
            }
            (Some(_), None) => tracing::info!("the store takes commits again"),
            _ => {}
        }
        self.failure = error.map(|error| (error, Instant::now()));
        outcome.map(|()| commit)
    }
}
