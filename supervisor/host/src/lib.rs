//! What the processes of one machine share: the home folder, logs and process identity.

#![warn(missing_docs)]

pub mod api_keys;
pub mod cgroup;
mod compat;
mod home;
mod lock;
pub mod log;
pub mod process;
pub mod program;
mod ticker;

#[doc(hidden)]
pub use compat::Metronome;
pub use home::{Home, make_private, replace_file};
pub use lock::Lock;
pub use ticker::Ticker;
