//! One module for each command: its arguments, and what it prints.

pub mod alerts;
pub mod baseline;
pub mod check;
pub mod checkpoint;
pub mod completions;
pub mod doctor;
pub mod down;
pub mod drain;
pub mod drill;
pub mod exec;
pub mod explain;
pub mod hold;
pub mod incidents;
pub mod init;
pub mod invite;
pub mod join;
pub mod leave;
pub mod logs;
pub mod selftest;
pub mod service;
pub mod shm_cleanup;
pub mod status;
pub mod task_handler;
pub mod tune;
pub mod up;
