//! The node daemon and its keepers.
