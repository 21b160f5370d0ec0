//! What a fabric was measured to carry, and what follows from that.
//!
//! A [`Baseline`] comes from [`measure`], which is a rank's program, or from [`import`]. It gives a
//! job its [`Floor`], and [`select`] turns it into a choice of algorithms. Bandwidths are in GB/s
//! and times in microseconds, by nccl-tests' formulas.

mod fabric;
mod floor;
pub mod import;
pub mod measure;
mod pairs;
mod record;
pub mod select;
#[cfg(test)]
mod tests;

pub use fabric::{Fabric, Machine};
pub use floor::Floor;
pub use pairs::{Pair, Suspect};
pub use record::{Baseline, Rate, Size, Source, Timing, Unfit};
