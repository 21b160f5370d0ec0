//! The real gateway over real sockets. The test plays its clients, its engine and its controller.

mod agents;
mod client;
mod corruption;
mod cors;
mod engine_misbehaviour;
mod grpc_stand_ins;
mod harness;
mod http_engines;
mod http_stand_in;
mod journal;
mod journal_format;
mod limits;
mod memory;
mod openai_api;
mod passthrough;
mod recovery;
mod replay;
mod restart_scenario;
mod resume_contract;
mod resume_methods;
mod stand_in_model;
mod translation;

use std::time::Duration;

/// Bounds a wait, so that a fault fails its test and does not hang it.
async fn with_timeout<T>(work: impl Future<Output = T>) -> T {
    tokio::time::timeout(Duration::from_secs(60), work).await.expect("it happens within a minute")
}
