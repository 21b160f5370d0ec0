//! This machine's part in a cluster: its settings, its daemons and its membership.
//!
//! Daemons read the [`Settings`] once, as they start, so every [`Change`] restarts them. No change
//! touches a rank. A `supervisor run` leaves the settings alone, and uses one of the [`run_homes`].
#![warn(missing_docs)]

mod autostart;
pub mod daemons;
pub mod damaged_state;
mod etcd_flags;
pub mod gpus;
mod machine_flags;
pub mod membership;
pub mod network;
pub mod run_homes;
mod settings;
mod settings_change;
mod ssh_setup;
pub mod systemd;
mod up_flags;

pub use autostart::{await_own_nodes, await_retirement, client, has_live_jobs};
pub use etcd_flags::EtcdFlags;
pub use machine_flags::{MachineFlags, parse_name};
pub use settings::{Settings, SettingsError, config_folder};
pub use settings_change::Change;
pub use up_flags::Setup;
