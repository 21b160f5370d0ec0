//! OpenAI's shapes for requests, replies and errors. Nothing in here waits or does I/O.

mod error;
mod fields;
mod reply;
mod request;

use std::time::SystemTime;

pub use error::ApiError;
pub use reply::{Chunks, completion, model};
pub use request::Ask;

/// Which of the two completion routes a request came by.
#[derive(Clone, Copy)]
pub enum Dialect {
    Chat,
    Text,
}

impl Dialect {
    pub fn id_prefix(self) -> &'static str {
        match self {
            Self::Chat => "chatcmpl",
            Self::Text => "cmpl",
        }
    }
}

pub fn unix_seconds() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs()
}
