//! Causal attention over a paged KV cache.

use std::ops::Range;

use bytemuck::{Zeroable, cast_slice, cast_slice_mut, zeroed_vec};
use candle_core::{CpuStorage, CustomOp1, Layout, Result, Shape, Tensor};
use rayon::prelude::*;

use super::activation::softmax;
use super::floats;
use super::panel::{Line, Panel, WIDTH, accumulate};

/// How many tokens a block of the cache holds: its keys are then exactly one panel.
pub const BLOCK_TOKENS: usize = WIDTH;

/// How many queries share one pass over the keys and values.
const QUERY_TILE: usize = 24;

/// Consecutive tokens of one sequence. A batch is several spans, whose tokens are its rows.
#[derive(Clone, PartialEq, prost::Message)]
pub struct Span {
    /// The position of the first token.
    #[prost(uint32, tag = "1")]
    pub start: u32,
    #[prost(uint32, repeated, tag = "2")]
    pub tokens: Vec<u32>,
    /// The cache slot of each block of the sequence, up to the last token.
    #[prost(uint32, repeated, tag = "3")]
    pub slots: Vec<u32>,
    /// Whether the logits after the last token are wanted.
    #[prost(bool, tag = "4")]
    pub predicts: bool,
}

impl Span {
    pub fn positions(&self) -> Range<usize> {
        self.start as usize..self.start as usize + self.tokens.len()
    }
}

/// One rank's keys and values, in blocks that are allocated on first use.
///
/// A block is laid out `[head][layer][keys, values]`, so a range of heads is one run of bytes. Keys
/// are a panel with a column for each token; values are panels with a column for each dimension.
pub struct KvCache {
    heads: usize,
    layers: usize,
    head_dim: usize,
    blocks: Vec<Vec<Line<f32>>>,
}

impl KvCache {
    pub fn new(heads: usize, layers: usize, head_dim: usize) -> Self {
        Self { heads, layers, head_dim, blocks: Vec::new() }
    }

    /// How many values a block holds for each head.
    pub fn values_per_head(&self) -> usize {
        self.layers * self.lines_per_layer() * WIDTH
    }

    pub fn block(&self, slot: u32) -> &[f32] {
        cast_slice(&self.blocks[slot as usize])
    }

    pub fn first_blocks_mut(&mut self, count: usize) -> impl Iterator<Item = &mut [f32]> {
        self.allocate(count);
        self.blocks[..count].iter_mut().map(|block| cast_slice_mut(block))
    }

    /// Stores the batch's keys and values, both `[rows, heads, head_dim]`.
    pub fn append(&mut self, layer: usize, batch: &[Span], k: &Tensor, v: &Tensor) -> Result<()> {
        let head_dim = self.head_dim;
        let (k, v) = (k.flatten_all()?.to_vec1::<f32>()?, v.flatten_all()?.to_vec1::<f32>()?);
        let mut vectors = k.chunks(head_dim).zip(v.chunks(head_dim));
        for span in batch {
            for position in span.positions() {
                let slot = span.slots[position / BLOCK_TOKENS] as usize;
                let token = position % BLOCK_TOKENS;
                self.allocate(slot + 1);
                for (head, (key, value)) in (0..self.heads).zip(&mut vectors) {
                    let lines = self.lines_of(head, layer);
                    let (keys, values) = self.blocks[slot][lines].split_at_mut(head_dim);
                    keys.iter_mut().zip(key).for_each(|(line, key)| line.0[token] = *key);
                    for (panel, value) in values.chunks_mut(BLOCK_TOKENS).zip(value.chunks(WIDTH)) {
                        panel[token].0[..value.len()].copy_from_slice(value);
                    }
                }
            }
        }
        Ok(())
    }

    /// Attends with `q`, `[rows, query heads, head_dim]`, whose own keys are already appended.
    /// `groups` has the query heads of each of this cache's heads.
    pub fn attend(
        &self,
        layer: usize,
        batch: &[Span],
        groups: &[Range<usize>],
        q: &Tensor,
    ) -> Result<Tensor> {
        q.apply_op1_no_bwd(&Attention { cache: self, layer, batch, groups })
    }

    fn lines_per_layer(&self) -> usize {
        self.head_dim + self.head_dim.div_ceil(WIDTH) * BLOCK_TOKENS
    }

    fn lines_of(&self, head: usize, layer: usize) -> Range<usize> {
        let start = (head * self.layers + layer) * self.lines_per_layer();
        start..start + self.lines_per_layer()
    }

    fn allocate(&mut self, blocks: usize) {
        let lines = self.heads * self.layers * self.lines_per_layer();
        self.blocks.resize_with(blocks.max(self.blocks.len()), || zeroed_vec(lines));
    }
}

struct Attention<'a> {
    cache: &'a KvCache,
    layer: usize,
    batch: &'a [Span],
    groups: &'a [Range<usize>],
}

/// One head of one token.
struct Query {
    /// Where its vector starts, in the input and in the output.
    offset: usize,
    /// How many tokens it sees.
    visible: usize,
}

/// Queries that read the same keys and values, by position.
struct Tile<'a> {
    slots: &'a [u32],
    head: usize,
    queries: Vec<Query>,
}

impl CustomOp1 for Attention<'_> {
    fn name(&self) -> &'static str {
        "attention"
    }

    fn cpu_fwd(&self, q: &CpuStorage, layout: &Layout) -> Result<(CpuStorage, Shape)> {
        let (rows, heads, head_dim) = layout.shape().dims3()?;
        let q = floats(q, layout)?;
        let tiles = self.tiles(heads);
        let results: Vec<_> = tiles.par_iter().map(|tile| self.attend(tile, q)).collect();

        let mut y = vec![0.0; q.len()];
        for (tile, result) in tiles.iter().zip(results) {
            for (query, vector) in tile.queries.iter().zip(result.chunks(head_dim)) {
                y[query.offset..][..head_dim].copy_from_slice(vector);
            }
        }
        Ok((CpuStorage::F32(y), (rows, heads * head_dim).into()))
    }
}

impl Attention<'_> {
    fn tiles(&self, heads: usize) -> Vec<Tile<'_>> {
        let mut tiles = Vec::new();
        let mut first_row = 0;
        for span in self.batch {
            for (head, group) in self.groups.iter().enumerate() {
                let mut queries =
                    (first_row..).zip(span.positions()).flat_map(|(row, position)| {
                        group.clone().map(move |query_head| Query {
                            offset: (row * heads + query_head) * self.cache.head_dim,
                            visible: position + 1,
                        })
                    });
                for _ in 0..(span.tokens.len() * group.len()).div_ceil(QUERY_TILE) {
                    let queries = queries.by_ref().take(QUERY_TILE).collect();
                    tiles.push(Tile { slots: &span.slots, head, queries });
                }
            }
            first_row += span.tokens.len();
        }
        tiles
    }

    /// The tile's output vectors, one after another.
    fn attend(&self, tile: &Tile, q: &[f32]) -> Vec<f32> {
        let (head_dim, rows) = (self.cache.head_dim, tile.queries.len());
        let visible = tile.queries[rows - 1].visible;
        let padded = visible.next_multiple_of(BLOCK_TOKENS);
        let lines = self.cache.lines_of(tile.head, self.layer);
        let blocks = padded / BLOCK_TOKENS;
        let keys_and_values = |block: usize| {
            let slot = tile.slots[block.min(blocks - 1)];
            self.cache.blocks[slot as usize][lines.clone()].split_at(head_dim)
        };

        let scale = (head_dim as f32).sqrt().recip();
        let vectors = tile.queries.iter().flat_map(|query| &q[query.offset..][..head_dim]);
        let scaled: Vec<f32> = vectors.map(|value| value * scale).collect();
        let mut scores = vec![0.0; rows * padded];
        let mut sums = vec![Line::zeroed(); rows];
        for block in 0..blocks {
            let [(lines, _), (next, _)] = [block, block + 1].map(keys_and_values);
            accumulate(&mut sums, &scaled, head_dim, Panel { lines, next });
            for (scores, line) in scores[block * BLOCK_TOKENS..].chunks_mut(padded).zip(&mut sums) {
                scores[..BLOCK_TOKENS].copy_from_slice(&line.0);
                *line = Line::zeroed();
            }
        }

        // A later token gets a weight of exactly zero, so it is as if it were not there yet.
        let totals = scores.chunks_mut(padded).zip(&tile.queries).map(|(scores, query)| {
            scores[query.visible..].fill(f32::NEG_INFINITY);
            softmax(scores)
        });
        let totals: Vec<f32> = totals.collect();

        let mut sums = vec![Line::zeroed(); head_dim.div_ceil(WIDTH) * rows];
        for block in 0..blocks {
            let [(_, values), (_, next)] = [block, block + 1].map(keys_and_values);
            let first = block * BLOCK_TOKENS;
            // The rest of the last block is left over from another sequence.
            let tokens = BLOCK_TOKENS.min(visible - first);
            for (sums, at) in sums.chunks_mut(rows).zip((0..).step_by(BLOCK_TOKENS)) {
                let panel = Panel { lines: &values[at..at + tokens], next: &next[at..] };
                accumulate(sums, &scores[first..], padded, panel);
            }
        }

        let mut y = Vec::with_capacity(rows * head_dim + WIDTH);
        for (row, total) in totals.into_iter().enumerate() {
            for line in sums[row..].iter().step_by(rows) {
                y.extend(line.0.iter().map(|sum| sum / total));
            }
            y.truncate((row + 1) * head_dim);
        }
        y
    }
}
