//! What the processes of one machine share: the home folder, logs and process identity.

mod home;
mod lock;
pub mod log;
mod metronome;
pub mod process;

pub use home::{Home, make_private};
pub use lock::Lock;
pub use metronome::Metronome;
