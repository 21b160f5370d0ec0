//! One rank's share of a Llama-shaped model, and the forward pass that the ranks make together.

mod config;
mod layer;
mod rope;
mod share;
#[cfg(test)]
mod tests;
mod weights;

use std::path::Path;

use anyhow::Result;
use candle_core::{Device, Tensor};
use ringkeeper_worker::Communicator;

use crate::kernels::{KvCache, Linear, Span};
pub use config::Config;
use layer::{Layer, Norm, sum_over_ranks};
pub use share::Share;
use weights::Weights;

pub struct Model {
    pub config: Config,
    pub share: Share,
    /// Equal for two models only if they compute the same keys and values.
    pub fingerprint: blake3::Hash,
    embedding: Linear,
    layers: Vec<Layer>,
    norm: Norm,
    /// `None` if tied to the embedding.
    head: Option<Linear>,
}

impl Model {
    pub fn load(folder: &Path, rank: usize, ranks: usize) -> Result<Self> {
        let config = Config::read(folder)?;
        let share = Share::of(&config, rank, ranks)?;
        let weights = Weights::open(folder)?;
        let by_token = |name: &str| -> Result<Linear> {
            let matrix = weights.matrix(name, config.vocabulary, config.hidden)?;
            Ok(Linear::pack(matrix, share.vocabulary.clone(), 0..config.hidden)?)
        };
        let layers = (0..config.layers).map(|index| Layer::load(&weights, index, &config, &share));

        let mut fingerprint = blake3::Hasher::new();
        fingerprint.update(bytemuck::cast_slice(config.rope.frequencies()));
        fingerprint.update(format!("{} {}", config.layers, config.norm_epsilon).as_bytes());
        weights.fingerprint(&mut fingerprint);

        Ok(Self {
            fingerprint: fingerprint.finalize(),
            embedding: by_token("model.embed_tokens.weight")?,
            layers: layers.collect::<Result<_>>()?,
            norm: Norm::load(&weights, "model.norm", config.hidden, &config)?,
            head: (!config.tied_head).then(|| by_token("lm_head.weight")).transpose()?,
            config,
            share,
        })
    }

    pub fn empty_cache(&self) -> KvCache {
        KvCache::new(self.share.kv_heads.len(), self.config.layers, self.config.head_dim)
    }

    /// Adds the batch to the cache, and returns the logits of each span that predicts.
    pub fn forward(
        &self,
        batch: &[Span],
        cache: &mut KvCache,
        ring: &mut Communicator,
    ) -> Result<Vec<Vec<f32>>> {
        let rotation = self.config.rope.at(batch.iter().flat_map(Span::positions))?;
        let mut x = sum_over_ranks(&self.embed(batch)?, ring)?;
        for layer in &self.layers {
            let attended = layer.attend(&x, &rotation, batch, cache)?;
            x = (x + sum_over_ranks(&attended, ring)?)?;
            x = (sum_over_ranks(&layer.feed_forward(&x)?, ring)? + x)?;
        }

        let mut rows = 0;
        let predicting = batch.iter().filter_map(|span| {
            rows += span.tokens.len() as u32;
            span.predicts.then_some(rows - 1)
        });
        let predicting = Tensor::from_iter(predicting, &Device::Cpu)?;
        if predicting.elem_count() == 0 {
            return Ok(Vec::new());
        }
        let x = self.norm.forward(&x.index_select(&predicting, 0)?)?;
        self.gather_logits(&self.head.as_ref().unwrap_or(&self.embedding).forward(&x)?, ring)
    }

    /// Zeros for the tokens that another rank holds.
    fn embed(&self, batch: &[Span]) -> Result<Tensor> {
        let own = &self.share.vocabulary;
        let tokens = batch.iter().flat_map(|span| &span.tokens).map(|&token| token as usize);
        let vectors = tokens.flat_map(|token| match own.contains(&token) {
            true => self.embedding.weights_of(token - own.start),
            false => vec![0.0; self.config.hidden],
        });
        Ok(Tensor::from_iter(vectors, &Device::Cpu)?.reshape(((), self.config.hidden))?)
    }

    fn gather_logits(&self, own: &Tensor, ring: &mut Communicator) -> Result<Vec<Vec<f32>>> {
        let (vocabulary, ranks) = (self.config.vocabulary, ring.size());
        // An all-gather takes equal shares.
        let (rows, width) = (own.dim(0)?, vocabulary.div_ceil(ranks));
        let own = own.pad_with_zeros(1, 0, width - own.dim(1)?)?.flatten_all()?.to_vec1::<f32>()?;
        let mut all = vec![0.0; own.len() * ranks];
        ring.all_gather(&own, &mut all)?;

        let part = |row, rank| {
            &all[(rank * rows + row) * width..][..share::part(vocabulary, rank, ranks).len()]
        };
        let whole = |row| (0..ranks).map(|rank| part(row, rank)).collect::<Vec<_>>().concat();
        Ok((0..rows).map(whole).collect())
    }
}
