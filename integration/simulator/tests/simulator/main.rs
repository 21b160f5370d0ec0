//! A few thousand seeds, proof that the checks can fail, and a story for each bug that they found.

mod found;
mod seeds;
