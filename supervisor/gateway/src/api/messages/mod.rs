//! Anthropic's Messages API.

mod reply;
mod request;

pub use reply::Events;
pub use request::to_chat;
