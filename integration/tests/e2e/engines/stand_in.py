"""Plays vLLM, SGLang or TensorRT-LLM on a port, with a model that says what it is scripted to.

A file `fault` in its folder, holding `kill TEXT`, `freeze TEXT` or `hang TEXT`, is removed and
carried out once TEXT has been sent. A prompt with the word POISON ends the process.
With ENDS_THE_TURN set, its template closes the last message whatever it is told.
While a file `garbage` is there, which a new process removes, every token is "!".
A user who says `Call TOOL with JSON` gets that call, and then what the tool gave.
"""

import json
import os
import re
import signal
import sys
import threading
import uuid
import zlib
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

engine, port = sys.argv[1], int(sys.argv[2])
THOUGHT, STORY = "Let me think.", "One, two, 三, 四, five. THE END of it."
METRICS = {
    "vllm": "vllm:generation_tokens_total {}\nvllm:kv_cache_usage_perc 0.1\n",
    "sglang": 'sglang:realtime_tokens_total{{mode="decode"}} {}\n',
    "trtllm": '[{{"iter": {}}}]',
}
GATEWAYS_QUESTION = "Count to 20."
PROMPT_TOKENS = 10
generated = 0
working = threading.Event()
working.set()
Path("garbage").unlink(missing_ok=True)


def tokens_of(text):
    return re.findall(r"</?think>|\s*\w+|\s*\W", text)


def id_of(token):
    """Ids must outlive the process, so each is a hash, and a file holds its token."""
    number = zlib.crc32(token.encode())
    if not (file := Path(f"token-{number}")).exists():
        draft = Path(f"{file}-{uuid.uuid4().hex}")
        draft.write_text(token, "utf-8")
        draft.rename(file)
    return number


def script(request):
    """The text and the tool call: each tool in turn, and then what they gave."""
    tools = [tool["function"] for tool in request.get("tools", [])]
    messages = request["messages"]
    if messages[0]["content"] == GATEWAYS_QUESTION:
        return "1, 2, 3.", None
    results = [it["content"] for it in messages if it["role"] == "tool"]
    if not tools:
        return STORY, None
    task = "\n".join(it["content"] for it in messages if it["role"] == "user")
    order = re.search(r"^Call (\w+) with (\{.*\})$", task, re.MULTILINE)
    if len(results) == (1 if order else len(tools)):
        return f"The tools said: {' and '.join(results)}", None
    if order:
        assert order[1] in (tool["name"] for tool in tools)
        return "I will use a tool.", order.groups()
    tool, arguments = tools[len(results)], {}
    for name, schema in tool["parameters"]["properties"].items():
        named = [word for word in schema.get("enum", []) if word in task]
        arguments[name] = named[0] if named else int(results[-1])
    return "I will use a tool.", (tool["name"], json.dumps(arguments))


def answer(request):
    """Each token of the whole answer, with what the engine's parsers make of it."""
    if Path("garbage").exists():
        choice = {"text": "!"} if "prompt" in request else {"delta": {"content": "!"}}
        return [("!", dict(choice)) for _ in range(request.get("max_tokens") or 100)]
    if "prompt" in request:
        return [(token, {"text": token}) for token in tokens_of(" 4, 5, 6")]
    text, call = script(request)
    field = "reasoning" if engine == "vllm" else "reasoning_content"
    thought = [(token, {field: token}) for token in tokens_of(THOUGHT)]
    deltas = [("<think>", {}), *thought, ("</think>", {})]
    deltas += [(token, {"content": token}) for token in tokens_of(text)]
    if call:
        named = {"id": f"call_{uuid.uuid4().hex}", "function": {"name": call[0]}}
        deltas.append((call[0], {"tool_calls": [{"index": 0, **named}]}))
        for token in tokens_of(call[1]):
            fragment = {"index": 0, "function": {"arguments": token}}
            deltas.append((token, {"tool_calls": [fragment]}))
    return [(token, {"delta": delta}) for token, delta in deltas]


def given_tokens(request):
    """How many tokens the request adds to the prompt, as this engine reads it."""
    ids = request.get("kv_transfer_params", {}).get("prompt_token_ids")
    if isinstance(ids := ids or request.get("prompt"), list):
        return len(ids) - PROMPT_TOKENS
    last = request.get("messages", [{}])[-1]
    if last.get("role") != "assistant":
        return 0
    options = request.get("chat_template_kwargs", {}) if engine == "trtllm" else request
    is_open = (
        options.get("continue_final_message") and "ENDS_THE_TURN" not in os.environ
    )
    # SGLang appends the content to the prompt. The others render the reasoning too.
    thought = f"<think>{last.get('reasoning_content', '')}</think>"
    rendered = ("" if engine == "sglang" else thought) + last["content"]
    return len(tokens_of(rendered)) + (0 if is_open else 1)


def chunks(request):
    given = given_tokens(request)
    prompt = PROMPT_TOKENS + given
    whole = answer(request)
    # The gateway's tests of continuing put a "1" into its mouth, and need a token of text after it.
    said = [it["content"] for it in request.get("messages", [])]
    is_test = said[:1] == [GATEWAYS_QUESTION] and said[-1].endswith("1")
    for count, (token, choice) in enumerate(
        whole[-1:] if is_test else whole[given:], 1
    ):
        usage = {"prompt_tokens": prompt, "completion_tokens": count}
        chunk = {"choices": [choice], "usage": usage}
        if request.get("return_token_ids"):
            choice["token_ids"] = [id_of(token)]
            place = choice if "prompt" in request else chunk
            place["prompt_token_ids"] = [0] * prompt if count == 1 else None
        yield token, chunk


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def reply(self, body, status=200):
        self.send_response(status)
        self.end_headers()
        self.wfile.write((body if isinstance(body, str) else json.dumps(body)).encode())

    def event(self, data):
        data = data if isinstance(data, str) else json.dumps(data, ensure_ascii=False)
        self.wfile.write(f"data: {data}\n\n".encode())

    def do_GET(self):
        models = {"data": [{"id": "maker/model", "object": "model"}]}
        pages = {"/v1/models": models, "/metrics": METRICS[engine].format(generated)}
        self.reply(pages.get(self.path, ""))

    def do_POST(self):
        global generated
        body = self.rfile.read(int(self.headers["content-length"]))
        request = json.loads(body)
        if b"POISON" in body:
            os._exit(0)
        if request["model"] != "maker/model":
            return self.reply({"message": "no such model"}, 404)
        unknown = {"continue_final_message", "parallel_tool_calls"} & request.keys()
        if engine == "trtllm" and unknown:
            return self.reply({"message": "extra inputs are not permitted"}, 400)
        if self.path == "/detokenize":
            tokens = [
                Path(f"token-{it}").read_text("utf-8") for it in request["tokens"]
            ]
            return self.reply(
                {"prompt" if engine == "vllm" else "text": "".join(tokens)}
            )
        self.maybe_fail("a request")
        working.wait()
        if not request.get("stream"):
            return self.reply({"choices": [{"text": " 3", "finish_reason": "length"}]})
        self.reply("")
        for token, chunk in chunks(request):
            working.wait()
            generated += 1
            self.event(chunk)
            self.maybe_fail(token)
        self.event({"choices": [{"delta": {}, "finish_reason": "stop"}]})
        self.event("[DONE]")

    def maybe_fail(self, sent):
        try:
            fault, _, text = Path("fault").read_text("utf-8").partition(" ")
            if not text or text not in sent:
                return
            Path("fault").unlink()
        except FileNotFoundError:
            return
        working.clear()
        if fault == "kill":
            if engine == "vllm":
                self.event({"error": {"message": "EngineCore died", "code": 500}})
                self.event("[DONE]")
            os._exit(0)
        if fault == "freeze":
            os.kill(os.getpid(), signal.SIGSTOP)
        working.wait()


ThreadingHTTPServer(("127.0.0.1", port), Handler).serve_forever()
