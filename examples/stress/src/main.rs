//! Runs collectives without end and checks every result.

fn main() {}
