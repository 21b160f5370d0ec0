"""Prints what transformers generates greedily in float32, as JSON.

Usage: reference.py MODEL FOLDER. Beside MODEL, it covers a small random model of each family and
each format, which it saves under FOLDER with MODEL's tokenizer.
"""

import json
import sys
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

NEW_TOKENS = 32
LONG_PROMPT = (
    " ".join(f"Lamp {n} was lit at {n * 7 % 24} o'clock." for n in range(30))
    + " Lamp 3"
)
PROMPTS = [
    "The capital of France is",
    "床前明月光，疑是",
    LONG_PROMPT,
    [{"role": "user", "content": "What is gravity?"}],
    [
        {"role": "system", "content": "Answer in one word."},
        {"role": "user", "content": "Say hello."},
        {"role": "assistant", "content": "Hello."},
        {"role": "user", "content": "Say goodbye."},
    ],
]

LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 128,
}
LINEAR_ROPE = {"rope_type": "linear", "rope_theta": 10000.0, "factor": 2.0}
# Family, format, ranks, and what sets it apart.
SMALL_MODELS = [
    (
        "llama",
        torch.float16,
        4,
        {"rope_parameters": LLAMA3_ROPE, "attention_bias": True},
    ),
    ("mistral", torch.float32, 1, {"rope_parameters": LINEAR_ROPE}),
    ("qwen2", torch.bfloat16, 2, {"tie_word_embeddings": True}),
    ("qwen3", torch.bfloat16, 3, {"head_dim": 48}),
]


def save_small_model(folder, tokenizer, family, dtype, settings):
    config = AutoConfig.for_model(
        family,
        vocab_size=len(tokenizer),
        hidden_size=96,
        intermediate_size=130,
        num_hidden_layers=2,
        num_attention_heads=6,
        num_key_value_heads=2,
        max_position_embeddings=1024,
        **settings,
    )
    model = AutoModelForCausalLM.from_config(config)
    torch.manual_seed(0)
    # Biases and norms too, which start as zeros and ones and would prove nothing.
    for name, parameter in model.named_parameters():
        torch.nn.init.normal_(parameter, mean=float("norm" in name), std=0.2)
    model.to(dtype).save_pretrained(folder, max_shard_size="5MB")
    tokenizer.save_pretrained(folder)


def case(name, model, tokenizer, prompt):
    request = {"model": name, "max_tokens": NEW_TOKENS, "temperature": 0}
    if isinstance(prompt, str):
        path, request["prompt"] = "/v1/completions", prompt
        inputs = tokenizer(prompt, return_tensors="pt")
    else:
        path, request["messages"] = "/v1/chat/completions", prompt
        inputs = tokenizer.apply_chat_template(
            prompt, add_generation_prompt=True, return_tensors="pt"
        )
    length = inputs["input_ids"].shape[1]
    tokens = model.generate(**inputs, max_new_tokens=NEW_TOKENS, do_sample=False)[
        0, length:
    ]
    return {
        "path": path,
        "request": request,
        "text": tokenizer.decode(tokens, skip_special_tokens=True),
        "usage": {"prompt_tokens": length, "completion_tokens": len(tokens)},
    }


def reference(name, tokenizer, ranks, prompts):
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    cases = [case(name, model, tokenizer, prompt) for prompt in prompts]
    return {"model": name, "ranks": ranks, "cases": cases}


def main():
    name, root = sys.argv[1], Path(sys.argv[2])
    tokenizer = AutoTokenizer.from_pretrained(name)
    references = [reference(name, tokenizer, 3, PROMPTS)]
    for family, dtype, ranks, settings in SMALL_MODELS:
        save_small_model(root / family, tokenizer, family, dtype, settings)
        references.append(reference(str(root / family), tokenizer, ranks, PROMPTS[2:4]))
    json.dump(references, sys.stdout)


if __name__ == "__main__":
    main()
