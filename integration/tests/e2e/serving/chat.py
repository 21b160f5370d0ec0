"""Streams one seeded chat from URL with the official client, and prints each piece as JSON."""

import json
import sys

from openai import OpenAI

client = OpenAI(
    base_url=f"{sys.argv[1]}/v1", api_key="unused", max_retries=0, timeout=120
)
stream = client.chat.completions.create(
    model=client.models.list().data[0].id,
    messages=[
        {"role": "user", "content": "Write a long story about a lighthouse keeper."}
    ],
    max_tokens=150,
    temperature=0.7,
    top_p=0.9,
    seed=7,
    stream=True,
)
for chunk in stream:
    if text := chunk.choices[0].delta.content:
        print(json.dumps(text), flush=True)
