//! OpenAI's Responses API. Its stored conversations are in the journal, so they outlive an engine.

mod reply;
mod request;

pub use reply::Events;
pub use request::to_chat;
