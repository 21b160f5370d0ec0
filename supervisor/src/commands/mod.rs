//! The commands that look and operate.

pub mod check;
pub mod down;
pub mod incidents;
pub mod init;
pub mod logs;
pub mod status;
