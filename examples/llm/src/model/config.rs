//! What `config.json` says, and whether we can run it.

use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;
use serde_json::Value;

use super::rope::Rope;
use crate::files::{read_json, read_optional_json};

const FAMILIES: [&str; 4] = ["llama", "mistral", "qwen2", "qwen3"];

pub struct Config {
    pub layers: usize,
    pub hidden: usize,
    pub intermediate: usize,
    pub heads: usize,
    pub kv_heads: usize,
    pub head_dim: usize,
    pub vocabulary: usize,
    pub context: usize,
    pub norm_epsilon: f32,
    pub tied_head: bool,
    pub rope: Rope,
    /// The tokens that end a generation.
    pub end_tokens: Vec<u32>,
}

#[derive(Deserialize)]
struct File {
    num_hidden_layers: usize,
    hidden_size: usize,
    intermediate_size: usize,
    num_attention_heads: usize,
    num_key_value_heads: Option<usize>,
    head_dim: Option<usize>,
    vocab_size: usize,
    max_position_embeddings: usize,
    rms_norm_eps: f32,
    #[serde(default)]
    tie_word_embeddings: bool,
    sliding_window: Option<usize>,
    use_sliding_window: Option<bool>,
}

impl Config {
    pub fn read(folder: &Path) -> Result<Self> {
        let path = folder.join("config.json");
        let generation = read_optional_json(&folder.join("generation_config.json"))?;
        Self::parse(&read_json(&path)?, &generation.unwrap_or_default())
            .with_context(|| format!("cannot run the model that {} describes", path.display()))
    }

    fn parse(json: &Value, generation: &Value) -> Result<Self> {
        let family = &json["model_type"];
        if !FAMILIES.iter().any(|known| family == known) {
            bail!("its model_type is {family}; use one of these: {}", FAMILIES.join(", "));
        }
        let activation = json["hidden_act"].as_str().unwrap_or("silu");
        ensure!(activation == "silu", "its hidden_act is {activation}, and only silu is supported");
        ensure!(
            json["quantization_config"].is_null(),
            "it has a quantization_config; use the model's f32, f16 or bf16 weights"
        );

        let file = File::deserialize(json)?;
        let heads = file.num_attention_heads;
        let kv_heads = file.num_key_value_heads.unwrap_or(heads);
        ensure!(
            heads > 0 && heads.is_multiple_of(kv_heads),
            "its {heads} attention heads do not form {kv_heads} equal groups"
        );
        let head_dim = file.head_dim.unwrap_or(file.hidden_size / heads);
        ensure!(
            (2..=4096).contains(&head_dim) && head_dim.is_multiple_of(2),
            "its head_dim is {head_dim}, not an even number up to 4096"
        );
        ensure!(file.hidden_size > 0 && file.num_hidden_layers > 0, "it has no layers to run");
        // Within its window, sliding attention is full attention.
        let window = file.sliding_window.filter(|_| file.use_sliding_window != Some(false));

        Ok(Self {
            layers: file.num_hidden_layers,
            hidden: file.hidden_size,
            intermediate: file.intermediate_size,
            heads,
            kv_heads,
            head_dim,
            vocabulary: file.vocab_size,
            context: file.max_position_embeddings.min(window.unwrap_or(usize::MAX)),
            norm_epsilon: file.rms_norm_eps,
            tied_head: file.tie_word_embeddings,
            rope: Rope::new(json, head_dim)?,
            end_tokens: [json, generation].into_iter().flat_map(end_tokens).collect(),
        })
    }
}

fn end_tokens(json: &Value) -> impl Iterator<Item = u32> {
    let ids = match &json["eos_token_id"] {
        Value::Array(several) => several.as_slice(),
        one => std::slice::from_ref(one),
    };
    ids.iter().filter_map(|id| id.as_u64()?.try_into().ok())
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::testing::tiny_config;

    fn with(key: &str, value: Value) -> Result<Config> {
        let mut config = tiny_config();
        config[key] = value;
        Config::parse(&config, &json!({"eos_token_id": [7, 8]}))
    }

    #[test]
    fn what_cannot_be_run_is_refused_by_name() {
        for (key, value, name) in [
            ("model_type", json!("gpt2"), "gpt2"),
            ("hidden_act", json!("gelu"), "gelu"),
            ("quantization_config", json!({"bits": 4}), "quantization_config"),
            ("rope_scaling", json!({"type": "yarn", "factor": 4.0}), "yarn"),
            ("rope_scaling", json!({"rope_type": "llama3"}), "factor"),
            ("partial_rotary_factor", json!(0.5), "partial_rotary_factor"),
            ("num_key_value_heads", json!(0), "0 equal groups"),
            ("head_dim", json!(7), "head_dim"),
        ] {
            let error = format!("{:#}", with(key, value).err().expect(key));
            assert!(error.contains(name), "{error}");
        }
    }

    #[test]
    fn both_files_name_end_tokens() {
        assert_eq!(with("eos_token_id", json!(2)).unwrap().end_tokens, [2, 7, 8]);
    }

    #[test]
    fn a_sliding_window_bounds_the_context() {
        assert_eq!(with("sliding_window", json!(100)).unwrap().context, 100);
    }
}
