//! The Rust SDK: join a ring, report progress, recover in place.
