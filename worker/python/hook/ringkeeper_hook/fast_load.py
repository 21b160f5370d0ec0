"""Completes the arguments of vLLM or SGLang with what only the rank's own image and disk can tell.

It picks a direct-I/O loader where that can work. It also names vLLM's model by its folder, as vLLM
itself does once the hub is off. That name is part of the keys of vLLM's compile cache, its KV cache
and its weight daemon, so a first start that used the hub's name would share none with a restart.
"""

from __future__ import annotations

import glob
import json
import os
import re
import subprocess
import sys
from importlib.util import find_spec

from . import FAST_LOAD, launch

_LOADER = "instanttensor"
#: With any of these options the user has a say in loading, or a second model may need another way.
_LOADER_OPTIONS = ("--load-format", "--model-loader", "--config", "--speculative")
#: With any of these, the engine looks for the model's files elsewhere or by other rules.
_HUB_OPTIONS = ("--download-dir", "--tokenizer-revision", "--code-revision")
_INDEX = "model.safetensors.index.json"
_OTHER_FORMATS = ["original/*", "metal/*", "onnx/*", "*.onnx", "*.gguf", "*.h5", "*.msgpack"]


def apply() -> bool:
    """Changes `sys.argv`, if this process is an engine whose job asks for that. Says if it is."""
    is_vllm = os.path.basename(sys.argv[0]) == "vllm"
    before_model = ("--model", "serve") if is_vllm else ("--model-path",)
    places = [sys.argv.index(it) + 1 for it in before_model if it in sys.argv[:-1]]
    if os.environ.get(FAST_LOAD) != "1" or not places:
        return False
    if not _is_model_configured() and (folder := _find_folder(sys.argv[places[0]])):
        _complete(places[0], folder, is_vllm=is_vllm)
    return True


def _complete(place: int, folder: str, *, is_vllm: bool) -> None:
    arguments, model = sys.argv, sys.argv[place]
    if is_vllm and folder != model:
        arguments[place] = folder
        if not _has_option("--served-model-name"):
            arguments += ["--served-model-name", model]
    if not _has_option(*_LOADER_OPTIONS) and _can_load_directly(folder):
        launch.log(f"the weights are read by direct I/O, with --load-format {_LOADER}")
        arguments += ["--load-format", _LOADER]


def _has_option(*prefixes: str) -> bool:
    return any(it.replace("_", "-").startswith(prefixes) for it in sys.argv[1:])


def _value_of(option: str) -> str | None:
    given = re.search(f"\0{option}[\0=]([^\0]+)", "\0".join(sys.argv))
    return given[1] if given else None


def _is_model_configured() -> bool:
    """Whether a `--config` file may say which files the model has, or what it is called."""
    if not (path := _value_of("--config")):
        return False
    try:
        with open(path, errors="replace") as file:
            return bool(re.search("revision|served.model.name|download.dir", file.read()))
    except OSError:
        return True  # The engine says what is wrong with it.


def _can_load_directly(folder: str) -> bool:
    """Every node must come to the same answer, since the ranks share their reads."""
    weights = [os.path.basename(it) for it in glob.glob(glob.escape(folder) + "/*.safetensors")]
    is_in_mistrals_format = any(it.startswith("consolidated") for it in weights)
    return bool(weights) and not is_in_mistrals_format and _has_loader()


def _has_loader() -> bool:
    has_gpu = os.path.exists(os.environ.get("RINGKEEPER_SYSROOT", "") + "/dev/nvidiactl")
    return has_gpu and bool(find_spec(_LOADER))


def _find_folder(model: str) -> str | None:
    """The model's folder, downloaded if need be. Without one, the engine is left to find it."""
    if os.path.isdir(model):
        return model
    uses_modelscope = any(it.endswith("_USE_MODELSCOPE") for it in os.environ)
    if not re.fullmatch(r"[\w.-]+/[\w.-]+", model) or uses_modelscope or _has_option(*_HUB_OPTIONS):
        return None
    revision = _value_of("--revision") or "main"
    try:
        from huggingface_hub import constants, snapshot_download

        # If the hub cannot be reached, the model may still be in the cache.
        is_downloaded = not constants.HF_HUB_OFFLINE and _download_in_child(model, revision)
        # Ignoring every file keeps the hub from asking for the formats that were left out.
        folder = snapshot_download(
            model, revision=revision, local_files_only=True, ignore_patterns="*"
        )
        if is_downloaded or _has_all_weights(folder):
            return folder
        problem = "some of its weights are missing"
    except Exception as error:
        problem = type(error).__name__
    launch.log(f"{model} is not in this node's cache: {problem}")
    if _has_loader():
        # An engine that fetched the model itself would not load as its peers do, and hang.
        os._exit(1)
    return None


def _has_all_weights(folder: str) -> bool:
    files = set(os.listdir(folder))
    if _INDEX not in files:
        return any(it.endswith((".safetensors", ".bin", ".pt")) for it in files)
    with open(os.path.join(folder, _INDEX)) as index:
        shards = set(json.load(index)["weight_map"].values())
    return all(os.path.exists(os.path.join(folder, it)) for it in shards)


def _download_in_child(model: str, revision: str) -> bool:
    """A download leaves threads behind, and this process may yet be forked."""
    script = (
        f"import sys; sys.path.insert(0, {launch.HOOK_FOLDER!r}); "
        f"from {__name__} import download; download({model!r}, {revision!r})"
    )
    return subprocess.run([sys.executable, "-c", script], check=False).returncode == 0


def download(model: str, revision: str) -> None:
    """Downloads a model, without the copies of its weights that an engine would not read."""
    from huggingface_hub import list_repo_files, snapshot_download

    files = list_repo_files(model, revision=revision)
    has_safetensors = any(it.endswith(".safetensors") and "/" not in it for it in files)
    pickled = ["pytorch_model*.bin", "*.pth"] if has_safetensors else []
    snapshot_download(model, revision=revision, ignore_patterns=_OTHER_FORMATS + pickled)
