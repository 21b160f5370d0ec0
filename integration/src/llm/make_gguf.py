"""Writes SmolLM2 as a GGUF file for llama.cpp: make_gguf.py MODEL_ID FILE."""

import json
import os
import sys
from pathlib import Path
from typing import Any

import gguf
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file

# Several times faster than 16 bits on a plain CPU.
Q8 = gguf.GGMLQuantizationType.Q8_0


def read(model: str, name: str) -> Any:
    return json.loads(Path(hf_hub_download(model, name)).read_bytes())


def describe_shape(out: gguf.GGUFWriter, config: dict[str, Any]) -> None:
    out.add_context_length(config["max_position_embeddings"])
    out.add_embedding_length(config["hidden_size"])
    out.add_feed_forward_length(config["intermediate_size"])
    out.add_block_count(config["num_hidden_layers"])
    out.add_head_count(config["num_attention_heads"])
    out.add_head_count_kv(config["num_key_value_heads"])
    out.add_layer_norm_rms_eps(config["rms_norm_eps"])
    out.add_rope_freq_base(config["rope_theta"])
    out.add_bos_token_id(config["bos_token_id"])
    out.add_eos_token_id(config["eos_token_id"])


def describe_tokenizer(out: gguf.GGUFWriter, model: str) -> None:
    tokenizer = read(model, "tokenizer.json")
    ids, merges = tokenizer["model"]["vocab"], tokenizer["model"]["merges"]
    types = [gguf.TokenType.NORMAL] * len(ids)
    for added in tokenizer["added_tokens"]:
        types[added["id"]] = gguf.TokenType.CONTROL
    out.add_tokenizer_model("gpt2")
    out.add_tokenizer_pre("smollm")
    out.add_add_bos_token(False)
    out.add_token_list(sorted(ids, key=ids.__getitem__))
    out.add_token_types(types)
    out.add_token_merges(merges)
    out.add_chat_template(read(model, "tokenizer_config.json")["chat_template"])


def add_weights(out: gguf.GGUFWriter, model: str, config: dict[str, Any]) -> None:
    names = gguf.TensorNameMap(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    half_head = config["hidden_size"] // config["num_attention_heads"] // 2
    for name, weight in load_file(hf_hub_download(model, "model.safetensors")).items():
        if ".q_proj." in name or ".k_proj." in name:
            # llama.cpp rotates neighbouring rows, where transformers pairs a head's halves.
            halves = weight.reshape(-1, 2, half_head, weight.shape[1])
            weight = halves.transpose(1, 2).reshape(weight.shape)
        stored = f"{names.get_name(name.removesuffix('.weight'))}.weight"
        values = weight.float().numpy()
        if values.ndim == 1:
            out.add_tensor(stored, values)
        else:
            out.add_tensor(stored, gguf.quantize(values, Q8), raw_dtype=Q8)


def main(model: str, path: Path) -> None:
    config, unfinished = read(model, "config.json"), path.with_suffix(f".{os.getpid()}")
    out = gguf.GGUFWriter(unfinished, "llama")
    describe_shape(out, config)
    describe_tokenizer(out, model)
    add_weights(out, model, config)
    out.write_header_to_file()
    out.write_kv_data_to_file()
    out.write_tensors_to_file()
    out.close()
    unfinished.rename(path)


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
