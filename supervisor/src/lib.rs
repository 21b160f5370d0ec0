//! A supervisor for multi-node GPU jobs.
