//! Collectives that can be aborted.
