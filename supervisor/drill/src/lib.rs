//! Fault injection, scoring and reports.
