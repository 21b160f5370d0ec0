"""Python runs this first, since `supervisor hook` puts its folder at the head of PYTHONPATH.

It takes that folder off again, starts the hook, and runs the `sitecustomize` that it was hiding.
"""

import os
import sys


def _leave_the_path() -> None:
    folder = os.path.dirname(__file__)
    sys.path[:] = [entry for entry in sys.path if entry != folder]
    entries = os.environ.pop("PYTHONPATH", folder).split(":")
    # Python has normalized the folder's path, and the variable may spell it otherwise.
    rest = [entry for entry in entries if os.path.abspath(entry) != folder]
    if rest:
        os.environ["PYTHONPATH"] = ":".join(rest)


def _run_the_hidden_one() -> None:
    ours = sys.modules.pop(__name__)
    try:
        __import__(__name__)
    except ImportError as error:
        if error.name != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, ours)


try:
    try:
        import ringkeeper_hook
    finally:
        _leave_the_path()
    ringkeeper_hook.start()
except Exception as error:
    sys.stderr.write("ringkeeper: the Python hook steps aside: " + repr(error) + "\n")
    if "RINGKEEPER_PARKED" in os.environ:
        # A warm spare that went on would run the script while its rank is still running.
        os._exit(1)
_run_the_hidden_one()
