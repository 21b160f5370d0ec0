"""Progress, checkpoints and recovery in place, for jobs under Ringkeeper.

Each part can be used alone, and all work with no supervisor, as a job of one rank.
"""

from ._checkpoints import Checkpoints, Restored
from ._native import CheckpointError
from ._progress import RingBroken, busy, progress
from ._ring import Ring, run

__all__ = [
    "CheckpointError",
    "Checkpoints",
    "Restored",
    "Ring",
    "RingBroken",
    "busy",
    "progress",
    "run",
]
