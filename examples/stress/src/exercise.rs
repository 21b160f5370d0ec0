//! One step: each kind of collective once, and each result checked.

use std::ops::Range;

use anyhow::Result;
use ringkeeper_worker::{Ring, bf16, f16};

use crate::pattern::{Number, expected, term, verify};

pub struct Exercise {
    elements: usize,
    sums: Vec<f32>,
    terms: Vec<bf16>,
    summed_share: Vec<bf16>,
    share: Vec<f16>,
    gathered: Vec<f16>,
    message: Vec<u8>,
}

impl Exercise {
    pub fn new(ring: &Ring, elements: usize) -> Self {
        let whole = elements * ring.size();
        Self {
            elements,
            sums: zeros(elements),
            terms: zeros(whole),
            summed_share: zeros(elements),
            share: zeros(elements),
            gathered: zeros(whole),
            message: zeros(elements),
        }
    }

    /// What the last all-reduce gave.
    pub fn sums(&self) -> &[f32] {
        &self.sums
    }

    pub fn step(&mut self, ring: &mut Ring, step: u64) -> Result<()> {
        let (rank, size, elements) = (ring.rank(), ring.size(), self.elements);
        let own = rank * elements..(rank + 1) * elements;

        self.sums = numbers(0..elements, |index| term(step, index, rank, size));
        ring.all_reduce(&mut self.sums)?;
        verify("the all-reduce", step, 0, &self.sums);

        self.terms = numbers(0..elements * size, |index| term(step, index, rank, size));
        ring.reduce_scatter(&self.terms, &mut self.summed_share)?;
        verify("the reduce-scatter", step, own.start, &self.summed_share);

        self.share = numbers(own, |index| expected(step, index));
        ring.all_gather(&self.share, &mut self.gathered)?;
        verify("the all-gather", step, 0, &self.gathered);

        let root = (step % size as u64) as usize;
        if rank == root {
            self.message = numbers(0..elements, |index| expected(step, index));
        }
        ring.broadcast(&mut self.message, root)?;
        verify("the broadcast", step, 0, &self.message);

        Ok(ring.barrier()?)
    }
}

fn zeros<T: Number>(count: usize) -> Vec<T> {
    vec![T::of(0.0); count]
}

fn numbers<T: Number>(indices: Range<usize>, value: impl Fn(usize) -> f32) -> Vec<T> {
    indices.map(value).map(T::of).collect()
}
