//! The shared-memory counters that a rank writes and its node reads.
