//! NCCL's own account of a job, from the RAS thread that runs in every rank since 2.24.
//!
//! The port is unauthenticated and its owner may be frozen, so every exchange has a deadline and
//! every answer a bound.

mod client;
mod event;
mod json;
mod report;
#[cfg(test)]
pub(crate) mod tests;
mod text;

pub use client::{
    DEFAULT_ADDRESS, Error, Format, MinVersion, Monitor, ask, status, status_if_at_least,
};
pub use event::Event;
pub use report::{Member, Report, Suspect, Trouble};
pub(crate) use text::TextReader;
