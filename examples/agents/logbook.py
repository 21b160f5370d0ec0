"""The document that the agents share, and the tools that they use on it."""

import json
import random
from pathlib import Path
from typing import Any

STATIONS = ["North", "Harbour", "Reef"]
EVENTS = ["lamp failed", "fog horn sounded", "lens cleaned", "supplies landed"]

PARAMETERS: dict[str, dict[str, Any]] = {
    "count_entries": {"station": {"enum": STATIONS}, "event": {"enum": EVENTS}},
    "file_report": {"station": {"enum": STATIONS}, "failures": {"type": "integer"}},
}
DESCRIPTIONS = {
    "count_entries": "Counts the days on which a station logged an event.",
    "file_report": "Files the number of lamp failures at a station.",
}


def schema_of(tool: str) -> dict[str, Any]:
    properties = PARAMETERS[tool]
    return {
        "type": "object",
        "properties": properties,
        "required": list(properties),
        "additionalProperties": False,
    }


class Logbook:
    def __init__(self, days: int, folder: Path) -> None:
        dice = random.Random(0)
        self.entries = [
            (dice.choice(STATIONS), dice.choice(EVENTS)) for _ in range(days)
        ]
        self.folder = folder

    def text(self) -> str:
        numbered = enumerate(self.entries, 1)
        return "\n".join(
            f"Day {n}, {station}: {event}" for n, (station, event) in numbered
        )

    def run(self, caller: str, tool: str, arguments: str) -> str:
        """A mistake in the call is a result too: the model may correct it."""
        with (self.folder / "tool-runs.log").open("a") as log:
            log.write(f"{caller}: {tool} {' '.join(arguments.split())}\n")
        try:
            return self._run(tool, json.loads(arguments))
        except (ValueError, KeyError, TypeError) as error:
            return f"Error: {error!r}"

    def _run(self, tool: str, arguments: dict[str, Any]) -> str:
        station = arguments["station"]
        if tool not in PARAMETERS or station not in STATIONS:
            raise ValueError("no such tool or station")
        if tool == "count_entries":
            return str(self.entries.count((station, arguments["event"])))
        report = self.folder / f"report-{station}.txt"
        report.write_text(f"{int(arguments['failures'])} lamp failures\n")
        return "filed"
