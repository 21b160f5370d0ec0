//! `supervisor drill`.
