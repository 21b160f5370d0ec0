//! The arithmetic of the forward pass, as candle custom ops and one kernel for GPUs.
//!
//! Invariant: a token's result is the same, bit for bit, whatever else is in the batch, whether it
//! is computed in a prefill or alone, and on however many threads. A recovery changes all three.
//! General libraries choose their summation order by shape, so they cannot promise this.

mod activation;
mod attention;
mod gpu;
mod linear;
mod panel;
#[cfg(test)]
mod tests;

use candle_core::{CpuStorage, Layout, Result, bail};

pub use activation::swiglu;
pub use attention::{BLOCK_TOKENS, KvCache, Span};
pub use gpu::{Gpu, GpuLinear};
pub use linear::{Linear, Matrix};

/// The values of an op's operand.
fn floats<'a>(storage: &'a CpuStorage, layout: &Layout) -> Result<&'a [f32]> {
    let Some((start, end)) = layout.contiguous_offsets() else {
        bail!("the operand is not contiguous")
    };
    Ok(&storage.as_slice()?[start..end])
}
