//! The controller: its API and its state store.
