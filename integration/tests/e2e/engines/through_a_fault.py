"""Streams four answers from URL, sends SIGNAL to PID in their midst, and requires them whole."""

import os
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

from anthropic import Anthropic
from openai import OpenAI

url, signal_name, pid = sys.argv[1:]
patience = {"api_key": "unused", "max_retries": 0, "timeout": 120}
openai = OpenAI(base_url=f"{url}/v1", **patience)
anthropic = Anthropic(base_url=url, **patience)


def case(line, last, tokens):
    """A pattern that leaves the model no doubt, so that a loss or a repeat shows."""
    lines = [line.format(number) for number in range(1, last + 1)]
    start, whole = ("\n".join(lines[:n]).rsplit(" ", 1)[0] for n in (4, last))
    messages = [
        {"role": "user", "content": "List 100 chapters."},
        {"role": "assistant", "content": start},
    ]
    return messages, whole.removeprefix(start), tokens


def by_openai(messages, tokens, on_text):
    with openai.chat.completions.stream(
        model="any",
        messages=messages,
        max_tokens=tokens,
        temperature=0,
        stream_options={"include_usage": True},
    ) as stream:
        for event in stream:
            if event.type == "content.delta" and event.delta:
                on_text(event.delta)
        completion = stream.current_completion_snapshot
    assert completion.choices[0].finish_reason == "length"
    return completion.usage.prompt_tokens, completion.usage.completion_tokens


def by_anthropic(messages, tokens, on_text):
    with anthropic.messages.stream(
        model="any",
        messages=messages,
        max_tokens=tokens,
        extra_body={"temperature": 0},
    ) as stream:
        for text in stream.text_stream:
            on_text(text)
        message = stream.get_final_message()
    assert message.stop_reason == "max_tokens"
    usage = message.usage
    return usage.input_tokens + usage.cache_read_input_tokens, usage.output_tokens


def check(client, messages, expected, tokens):
    prompt_tokens, _ = client(messages, 1, lambda text: None)
    all_warm.wait()
    pieces = []

    def on_text(text):
        pieces.append(text)
        if len(pieces) == 2:
            all_under_way.wait()

    usage = client(messages, tokens, on_text)
    assert "".join(pieces) == expected, pieces
    assert usage == (prompt_tokens, tokens), usage


def strike():
    os.kill(int(pid), signal.Signals[signal_name])


all_warm, all_under_way = Barrier(4, timeout=120), Barrier(4, strike, timeout=120)
cases = [case("Chapter {}: rain", 10, 37), case("第{}章 灯塔", 8, 48)]
with ThreadPoolExecutor(4) as pool:
    clients = (by_openai, by_anthropic)
    runs = [pool.submit(check, client, *it) for client in clients for it in cases]
    for run in runs:
        run.result()
