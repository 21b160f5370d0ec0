//! The two functions that need an exponential.

use std::f32::consts::LOG2_E;

use candle_core::{CpuStorage, CustomOp2, Layout, Result, Shape, Tensor, bail};
use fearless_simd::{Level, dispatch, f32x16, prelude::*};

use super::floats;

const LANES: usize = 16;

/// `silu(gate) * up`.
pub fn swiglu(gate: &Tensor, up: &Tensor) -> Result<Tensor> {
    gate.apply_op2_no_bwd(up, &SwiGlu)
}

struct SwiGlu;

impl CustomOp2 for SwiGlu {
    fn name(&self) -> &'static str {
        "swiglu"
    }

    fn cpu_fwd(
        &self,
        gate: &CpuStorage,
        gate_layout: &Layout,
        up: &CpuStorage,
        up_layout: &Layout,
    ) -> Result<(CpuStorage, Shape)> {
        if gate_layout.shape() != up_layout.shape() {
            bail!("swiglu of {:?} and {:?}", gate_layout.shape(), up_layout.shape())
        }
        let up = floats(up, up_layout)?;
        let mut y = floats(gate, gate_layout)?.to_vec();
        // Padded, as a scalar tail would round differently from the rest.
        y.resize(up.len().next_multiple_of(LANES), 0.0);
        dispatch!(Level::new(), simd => silu(simd, &mut y));
        y.truncate(up.len());
        y.iter_mut().zip(up).for_each(|(y, up)| *y *= up);
        Ok((CpuStorage::F32(y), gate_layout.shape().clone()))
    }
}

#[inline(always)]
fn silu<S: Simd>(simd: S, values: &mut [f32]) {
    for chunk in values.as_chunks_mut::<LANES>().0 {
        let x = f32x16::load_array_ref(simd, chunk);
        (x / (exp(simd, -x) + 1.0)).store_array(chunk);
    }
}

/// Turns `scores`, a multiple of 16, into the numerators of their softmax and returns the
/// denominator. Appending scores of minus infinity changes neither.
pub(super) fn softmax(scores: &mut [f32]) -> f32 {
    dispatch!(Level::new(), simd => softmax_with(simd, scores.as_chunks_mut().0))
}

#[inline(always)]
fn softmax_with<S: Simd>(simd: S, scores: &mut [[f32; LANES]]) -> f32 {
    let mut highest = f32x16::splat(simd, f32::NEG_INFINITY);
    for chunk in &*scores {
        highest = highest.max(f32x16::load_array_ref(simd, chunk));
    }
    let highest = highest.reduce_max();
    let mut total = f32x16::splat(simd, 0.0);
    for chunk in scores {
        let numerators = exp(simd, f32x16::load_array_ref(simd, chunk) - highest);
        numerators.store_array(chunk);
        total += numerators;
    }
    total.reduce_sum()
}

/// `eˣ = 2ⁿ · eʳ` with `|r| ≤ ln 2 / 2`, and `eʳ` by its Taylor series.
#[inline(always)]
fn exp<S: Simd>(simd: S, x: f32x16<S>) -> f32x16<S> {
    /// Below `e⁻⁶⁴` the result is zero, which keeps slow subnormals out of later products.
    const LIMIT: f32 = 64.0;
    /// ln 2 in two parts, of which the first times `n` is exact.
    const LN_2: [f32; 2] = [355.0 / 512.0, -2.121_944_4e-4];
    /// Adding this rounds to an integer and leaves its biased exponent in the low bits.
    const ROUNDER: f32 = (3 << 22 | 127) as f32;

    let bounded = x.max(-LIMIT).min(LIMIT);
    let rounded = bounded.mul_add(LOG2_E, ROUNDER);
    let n = rounded - ROUNDER;
    let r = n.mul_add(-LN_2[1], n.mul_add(-LN_2[0], bounded));
    let mut series = f32x16::splat(simd, 1.0 / 5040.0);
    for factorial in [720.0, 120.0, 24.0, 6.0, 2.0, 1.0, 1.0] {
        series = series.mul_add(r, 1.0f32 / factorial);
    }
    let power = series * f32x16::from_bits(rounded.to_bits() << 23);
    x.simd_lt(-LIMIT).select(f32x16::splat(simd, 0.0), power)
}
