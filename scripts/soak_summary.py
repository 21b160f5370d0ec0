"""Sums up the reports that scripts/soak leaves in a folder, and exits with 1 on a missed target."""

import json
import statistics
import sys
from collections import Counter, defaultdict
from contextlib import suppress
from pathlib import Path
from typing import Any

Document = dict[str, Any]

# The rest may each spoil one fault in a hundred.
NEVER = [
    "hang",
    "not-recovered",
    "wrong-result",
    "broken-stream",
    "orphan",
    "false-restart",
]
# How far a daemon may grow, from early in its drill to late, and still count as flat.
FLAT = {"memory_kib": 512, "descriptors": 4}


def spread(times: list[int]) -> str:
    return f"{statistics.median(times):.0f} / {max(times)}" if times else "-"


def show_times(faults: list[Document]) -> None:
    print(
        f"  {'fault':20}{'count':>6}{'failed':>8}{'detected, ms':>16}{'recovered, ms':>16}"
    )
    for name in sorted({it["fault"] for it in faults}):
        own = [it for it in faults if it["fault"] == name]
        detected, recovered = (
            spread([it[key] for it in own if it[key] is not None])
            for key in ("detected_ms", "recovered_ms")
        )
        failed = sum(not it["passed"] for it in own)
        print(f"  {name:20}{len(own):6}{failed:8}{detected:>16}{recovered:>16}")


def check_growth(reports: list[Document]) -> list[str]:
    misses = []
    for measure, most in FLAT.items():
        trends = [it for report in reports for it in report["trends"]]
        trends = [
            it for it in trends if it["measure"] == measure and not it["restarts"]
        ]
        if trends:
            worst = max(trends, key=lambda it: it["late"] - it["early"])
            growth = f"{worst['of']}, from {worst['early']} to {worst['late']}"
            print(f"  {measure} grew most in {growth}")
            if worst["late"] - worst["early"] > most:
                misses.append(f"{measure} is not flat")
    return misses


def check_part(name: str, folders: list[Path]) -> list[str]:
    """Prints a part's figures, and returns the targets that it missed."""
    paths = [folder / "report.json" for folder in folders]
    reports = [json.loads(path.read_text()) for path in paths if path.exists()]
    entries = [it for report in reports for it in report["faults"]]
    faults = [it for it in entries if it["passed"] is not None]
    flaws = Counter(
        problem["kind"] for it in faults + reports for problem in it["problems"]
    )
    owed = [it for it in faults if it["outcome"] != "undisturbed"]
    right = sum(it["blamed_right"] for it in owed)
    seconds = max((report["duration_ms"] for report in reports), default=0) // 1000

    print(
        f"{name}: {len(faults)} faults in {seconds} s, {len(entries) - len(faults)} skipped"
    )
    show_times(faults)
    print(f"  blamed rightly: {right} of the {len(owed)} that restarted or failed")
    print(
        "  " + ", ".join(f"{flaw}: {flaws[flaw]}" for flaw in [*NEVER, "late-verdict"])
    )
    misses = [flaw for flaw in NEVER if flaws[flaw]]
    # A storm replaces its daemons too often for a leak to show.
    if name != "storm":
        misses += check_growth(reports)
    elif flaws["wrong-blame"]:
        misses.append("wrong-blame")
    if sum(report["complete"] for report in reports) < len(folders) or not faults:
        misses.append("a drill did not run to its end")
    if right < 0.99 * len(owed):
        misses.append("under 99% blamed rightly")
    if flaws["late-verdict"] > 0.01 * len(owed):
        misses.append("over 1% of verdicts late")
    return [f"{name}: {miss}" for miss in misses]


def left_behind(out: Path) -> list[str]:
    """The pids of processes, daemons too, that still run in one of the homes."""
    mark, pids = f"RINGKEEPER_HOME={out}/".encode(), []
    for environment in Path("/proc").glob("[0-9]*/environ"):
        with suppress(OSError):
            if mark in environment.read_bytes():
                pids.append(environment.parent.name)
    return pids


def main(out: Path) -> int:
    parts = defaultdict(list)
    for folder in sorted(filter(Path.is_dir, out.iterdir())):
        parts[folder.name.split("-")[0]].append(folder)
    misses = [miss for part in parts.items() for miss in check_part(*part)]
    misses += [f"pid {pid} was left running" for pid in left_behind(out)]
    print(f"Times are the median and the longest. Each drill's report is in {out}.")
    print("\n".join(f"MISSED {miss}" for miss in misses) or "Every target was met.")
    return int(bool(misses))


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1])))
