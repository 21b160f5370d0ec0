//! Rotary position embedding.

use std::f32::consts::TAU;

use anyhow::{Context, Result, bail, ensure};
use candle_core::{Device, Tensor};
use serde_json::Value;

pub struct Rope {
    /// Radians a position, for each pair of dimensions. In f32, as the models were trained.
    frequencies: Vec<f32>,
}

/// The rotation of each row of a batch.
pub struct Rotation {
    cos: Tensor,
    sin: Tensor,
}

impl Rope {
    pub fn new(config: &Value, head_dim: usize) -> Result<Self> {
        // transformers 5 gathered under one key what older files spread out.
        let places = [&config["rope_scaling"], &config["rope_parameters"], config];
        let setting = |key: &str| places.iter().find_map(|place| place.get(key));
        let number = |key: &str| setting(key).and_then(Value::as_f64).map(|value| value as f32);
        let required = |key: &str| number(key).with_context(|| format!("its rope has no {key}"));

        ensure!(
            number("partial_rotary_factor").is_none_or(|factor| factor == 1.0),
            "its partial_rotary_factor is not supported"
        );
        let theta = number("rope_theta").unwrap_or(10_000.0);
        let plain = (0..head_dim).step_by(2).map(|dim| theta.powf(dim as f32 / head_dim as f32));
        let plain = plain.map(f32::recip);

        let frequencies = match setting("rope_type").or(setting("type")).and_then(Value::as_str) {
            None | Some("default") => plain.collect(),
            Some("linear") => {
                let factor = required("factor")?;
                plain.map(|frequency| frequency / factor).collect()
            }
            Some("llama3") => {
                let factor = required("factor")?;
                let (low, high) = (required("low_freq_factor")?, required("high_freq_factor")?);
                let trained_context = required("original_max_position_embeddings")?;
                let stretch = |frequency: f32| {
                    let turns = trained_context * frequency / TAU;
                    let kept = ((turns - low) / (high - low)).clamp(0.0, 1.0);
                    (1.0 - kept) * frequency / factor + kept * frequency
                };
                plain.map(stretch).collect()
            }
            Some(other) => bail!("its rope scaling is {other}; linear and llama3 are supported"),
        };
        Ok(Self { frequencies })
    }

    pub fn frequencies(&self) -> &[f32] {
        &self.frequencies
    }

    pub fn at(&self, positions: impl Iterator<Item = usize>) -> Result<Rotation> {
        let angles = positions.flat_map(|at| self.frequencies.iter().map(move |f| at as f32 * f));
        let angles = Tensor::from_iter(angles, &Device::Cpu)?;
        let angles = angles.reshape(((), self.frequencies.len()))?;
        Ok(Rotation { cos: angles.cos()?, sin: angles.sin()? })
    }
}

impl Rotation {
    /// Rotates `[rows, heads, head_dim]`.
    pub fn apply(&self, x: &Tensor) -> candle_core::Result<Tensor> {
        candle_nn::rotary_emb::rope_thd(&x.unsqueeze(0)?, &self.cos, &self.sin)?.squeeze(0)
    }
}
