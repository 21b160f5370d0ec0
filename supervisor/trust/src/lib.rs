//! How machines come to trust each other: tokens, certificates and mutual TLS.
//!
//! A machine shows a [`Token`] once, and is given the cluster's [`Credentials`]. With those its
//! [`Caller`] obtains a short-lived certificate from a [`Door`] whenever it needs one, and only a
//! certificate leads further. So a machine that was off for a year needs no new token.
//!
//! Invariants: nothing secret is sent before the other side has proved the pinned authority; a
//! machine's private key exists only in its memory; a caller's wall clock decides nothing.

mod authority;
mod caller;
mod credentials;
mod door;
mod pinned;
mod protocol;
#[cfg(test)]
mod tests;
mod token;

pub use authority::Authority;
pub use caller::{CallError, Caller, join};
pub use credentials::{Credentials, Pin, Secret};
pub use door::{Door, Joiner, Member, Refusal, Visitor};
pub use protocol::{receive, send};
pub use token::{MalformedToken, Token};
