"""What the hook and the rank's keeper tell each other."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping

#: The folder that holds `sitecustomize.py` and this package.
HOOK_FOLDER = os.path.dirname(os.path.dirname(__file__))


def shared_file(name: str) -> str:
    """The path of a file in the folder that the rank shares with its node."""
    return os.path.join(os.path.dirname(os.environ["RINGKEEPER_NOTES"]), name)


def command_line() -> list[str]:
    """The words that this Python was started with, its own options included."""
    with open("/proc/self/cmdline", "rb") as file:
        return [os.fsdecode(word) for word in file.read().split(b"\0")[:-1]]


def receive_environment() -> dict[str, str]:
    """Waits for the environment that wakes a spare. Exits if the spare is dismissed instead."""
    with open(0, "rb", closefd=False) as orders:
        order = orders.readline()
    if not order:
        os._exit(0)
    nothing = os.open(os.devnull, os.O_RDONLY)
    os.dup2(nothing, 0)
    os.close(nothing)
    return dict(json.loads(order))


def report_start(*, is_warm: bool, warning: str) -> None:
    """Tells the node, and the rank's log, why a start is slower than a warm one should be."""
    log(warning)
    try:
        path = shared_file("start.json")
        with open(f"{path}.{os.getpid()}", "w") as temporary:
            json.dump({"is_warm": is_warm, "warning": warning}, temporary)
        os.replace(temporary.name, path)
    except (KeyError, OSError):
        pass  # The log has it.


def log(text: str) -> None:
    os.write(2, f"ringkeeper: {text}\n".encode(errors="replace"))


def differences(old: Mapping[str, str], new: Mapping[str, str]) -> dict[str, str | None]:
    """The assignments that turn one environment into another."""
    return {key: new.get(key) for key in sorted({*old, *new}) if old.get(key) != new.get(key)}


def assign(variables: Mapping[str, str | None]) -> None:
    for key, value in variables.items():
        if value is None:
            os.environ.pop(key, None)
        else:
            os.environ[key] = value
