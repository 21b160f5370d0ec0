//! The OpenAI-compatible address that outlives the engine behind it.
//!
//! ```text
//! client <- routes <- transcript <- generation <- engine <- upstream <- controller
//!                                       `-> journal
//! ```
//! Each request has a generation: a task that asks whichever engine is current for the tokens that
//! are still missing. Clients only read its transcript, so none can slow an engine or see it change.
//! Invariant: a token is in the journal before it is in the transcript.

mod admission;
mod answers;
mod connections;
mod generation;
mod journal;
mod limits;
mod openai;
mod routes;
#[cfg(test)]
mod tests;
mod transcript;
mod upstream;

use std::io;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::path::PathBuf;
use std::sync::Arc;

use tokio::net::TcpListener;
use tokio::sync::watch;
use tonic::transport::Channel;

use crate::admission::Admission;
use crate::answers::Answers;
use crate::journal::Journal;
use crate::limits::Limits;
use crate::openai::ApiError;
use crate::upstream::Upstream;

pub struct Config {
    /// The run whose gateway this is.
    pub run: u64,
    /// Port 0 takes any free one. The controller is told which.
    pub listen: SocketAddr,
    pub controller: Channel,
    /// A folder for the journal alone. It is created if need be.
    pub journal: PathBuf,
}

#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    #[error(
        "cannot listen on {address}: {cause}\n\
         Free that address, or choose another with `[serve] listen` in the job file."
    )]
    Listen { address: SocketAddr, cause: io::Error },
}

/// Serves until `shutdown`, and then gives every open request an error.
pub async fn run(config: Config, shutdown: impl Future<Output = ()>) -> Result<(), Error> {
    run_within(Limits::DEFAULT, config, shutdown).await
}

async fn run_within(
    limits: Limits,
    config: Config,
    shutdown: impl Future<Output = ()>,
) -> Result<(), Error> {
    let cannot_listen = |cause| Error::Listen { address: config.listen, cause };
    let listener = TcpListener::bind(config.listen).await.map_err(cannot_listen)?;
    let url = url(listener.local_addr().map_err(cannot_listen)?);
    let gateway = Arc::new(Gateway {
        admission: Admission::new(limits),
        answers: Answers::default(),
        journal: Journal::open(config.journal, limits.journal),
        upstream: Upstream::new(config.run, url),
        closing: watch::Sender::new(false),
        started: openai::unix_seconds(),
        limits,
    });
    tokio::select! {
        () = connections::serve(listener, &gateway, shutdown) => Ok(()),
        never = gateway.upstream.follow(config.controller) => match never {},
        never = gateway.journal.expire() => match never {},
    }
}

/// What all requests share.
struct Gateway {
    limits: Limits,
    admission: Admission,
    answers: Answers,
    journal: Journal,
    upstream: Upstream,
    closing: watch::Sender<bool>,
    /// In Unix seconds.
    started: u64,
}

impl Gateway {
    async fn closed(&self) {
        let _ = self.closing.subscribe().wait_for(|&closing| closing).await;
    }

    async fn unless_closing<T>(
        &self,
        work: impl Future<Output = Result<T, ApiError>>,
    ) -> Result<T, ApiError> {
        tokio::select! {
            biased;
            () = self.closed() => Err(ApiError::unavailable("shutting_down", "The server is shutting down.")),
            result = work => result,
        }
    }
}

/// "Every address" is not one that a client can call.
fn url(mut address: SocketAddr) -> String {
    if address.ip().is_unspecified() {
        address.set_ip(match address {
            SocketAddr::V4(_) => Ipv4Addr::LOCALHOST.into(),
            SocketAddr::V6(_) => Ipv6Addr::LOCALHOST.into(),
        });
    }
    format!("http://{address}")
}
