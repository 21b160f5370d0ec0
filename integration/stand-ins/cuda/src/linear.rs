//! The stand-in cannot run PTX. It knows one kernel, the example server's, and computes it itself.

use half::{bf16, f16};

use crate::memory;

/// Like the kernel, it computes only the rows and outputs that the launch `covers`.
pub fn run(arguments: [u64; 6], covers: [usize; 2]) {
    let [x, w, y, ..] = arguments;
    let [.., inputs, outputs, format] = arguments.map(|argument| argument as usize);
    let [rows, covered] = covers;
    let x = memory::with(x, rows * inputs * 4, |bytes| widen(bytes, 0));
    let row_bytes = inputs * if format == 0 { 4 } else { 2 };
    for output in 0..outputs.min(covered) {
        let weights =
            memory::with(w + (output * row_bytes) as u64, row_bytes, |it| widen(it, format));
        for (row, x) in x.chunks(inputs).enumerate() {
            let at = y + 4 * (row * outputs + output) as u64;
            memory::with(at, 4, |bytes| bytes.copy_from_slice(&dot(x, &weights).to_ne_bytes()));
        }
    }
}

fn widen(bytes: &[u8], format: usize) -> Vec<f32> {
    let halves = bytes.as_chunks().0.iter().copied();
    match format {
        0 => bytes.as_chunks().0.iter().copied().map(f32::from_ne_bytes).collect(),
        1 => halves.map(|half| f16::from_ne_bytes(half).to_f32()).collect(),
        _ => halves.map(|half| bf16::from_ne_bytes(half).to_f32()).collect(),
    }
}

fn dot(x: &[f32], weights: &[f32]) -> f32 {
    let mut lanes = [0.0; 32];
    for (x, weights) in x.chunks(lanes.len()).zip(weights.chunks(lanes.len())) {
        lanes.iter_mut().zip(x.iter().zip(weights)).for_each(|(sum, (a, b))| *sum += a * b);
    }
    lanes.iter().sum()
}
