"""Plays a keeper to the hook in HOOK, and checks what a spare imports ahead and when it forks."""

import json
import os
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path

HOOK = sys.argv.pop()
#: Every module notes whether it was imported before its process was woken.
PREAMBLE = "import os\nAHEAD = 'RINGKEEPER_PARKED' in os.environ\n"
SERVER = """
import multiprocessing, os, sys
def child():
    {child}
if __name__ == "__main__":
    {server}
    process = multiprocessing.get_context("spawn").Process(target=child)
    process.start()
    process.join()
    sys.exit(process.exitcode)
"""


class Restart:
    """Runs a server once on port 1, and then wakes its spare with port 22."""

    def __init__(
        self, server="pass", child="pass", program=("server.py",), code=0, **modules
    ):
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            (folder / "server.py").write_text(SERVER.format(server=server, child=child))
            for module, text in modules.items():
                (folder / f"{module}.py").write_text(PREAMBLE + text)

            def launch(port):
                command = [sys.executable, "-B", *program, port]
                variables = {
                    "PORT": port,
                    "PYTHONPATH": HOOK,
                    "PYTHONUNBUFFERED": "1",
                    "RINGKEEPER_NOTES": f"{folder}/notes",
                    "RINGKEEPER_PYTHON_SERVER": json.dumps(command),
                }
                return command, {**os.environ, **variables}

            def run(order="", **more):
                command, variables = launch("1")
                options = {
                    "cwd": folder,
                    "capture_output": True,
                    "text": True,
                    "timeout": 120,
                }
                ran = subprocess.run(
                    command, check=False, env=variables | more, input=order, **options
                )
                assert ran.returncode == code, ran
                return ran.stdout.split()

            run()
            self.output = run(json.dumps(launch("22")[1]) + "\n", RINGKEEPER_PARKED="1")
            report = folder / "start.json"
            self.report = json.loads(report.read_text()) if report.exists() else None


class SpareRules(unittest.TestCase):
    def assert_warns(self, restart, is_warm, reason):
        self.assertEqual(restart.report["is_warm"], is_warm)
        self.assertIn(reason, restart.report["warning"])

    def test_a_script_or_a_module_runs_once_with_the_new_port(self):
        for program in (["server.py"], ["-m", "server"]):
            show = "import slow; print(slow.AHEAD, sys.argv[1], os.environ['PORT'])"
            restart = Restart(show, show, program, slow="")
            self.assertEqual(
                (restart.output, restart.report), (["True", "22", "22"] * 2, None)
            )

    def test_a_child_has_what_its_parent_has_changed_and_gives_it_its_exit_code(self):
        server = (
            "import resource; resource.setrlimit(resource.RLIMIT_NOFILE, (99, 99)); "
            "os.environ['MINE'] = 'set'; os.umask(0o77); print(os.getpid())"
        )
        child = (
            "import resource, slow; print(os.getppid(), slow.AHEAD, os.environ['MINE'], "
            "os.umask(0), resource.getrlimit(resource.RLIMIT_NOFILE)[0]); sys.exit(7)"
        )
        server, *seen = Restart(server, child, code=7, slow="").output
        self.assertEqual(seen, [server, "True", "set", str(0o77), "99"])

    def test_a_lock_that_a_thread_of_the_server_holds_is_free_in_its_child(self):
        server = (
            "import slow, threading as t; it = t.Thread(target=slow.LOCK.acquire); "
        )
        child = "import slow; print(slow.AHEAD, slow.LOCK.locked())"
        slow = "import threading\nLOCK = threading.Lock()"
        restart = Restart(server + "it.start(); it.join()", child, slow=slow)
        self.assertEqual(restart.output, ["True", "False"])

    def test_an_import_that_starts_a_thread_is_left_to_the_restart(self):
        pool = "import threading as t\nt.Thread(target=t.Event().wait, daemon=True).start()"
        server = "import slow, pool; print(slow.AHEAD, pool.AHEAD)"
        restart = Restart(server, slow="", pool=pool)
        self.assertEqual(restart.output, ["True", "False"])
        self.assert_warns(restart, True, "importing pool starts a thread")

    def test_a_spare_never_makes_an_import_that_started_cuda_or_came_after(self):
        gpu = (
            "import sys, types\nassert not AHEAD\n"
            "sys.modules['torch.cuda'] = types.SimpleNamespace(_initialized=True)"
        )
        server = "import slow, gpu, late; print(slow.AHEAD, gpu.AHEAD, late.AHEAD)"
        restart = Restart(server, slow="", gpu=gpu, late="")
        self.assertEqual(
            (restart.output, restart.report), (["True", "False", "False"], None)
        )

    def test_a_port_that_is_read_at_import_makes_the_restart_cold(self):
        for read, reason in (
            ("os.environ['PORT']", "PORT"),
            ("sys.argv[1]", "config reads"),
        ):
            config = f"import sys\nPORT = {read}"
            restart = Restart("import config; print(config.PORT)", config=config)
            self.assertEqual(restart.output, ["22"])
            self.assert_warns(restart, False, reason)

    def test_copying_the_environment_is_not_reading_it(self):
        restart = Restart("import slow; print(slow.AHEAD)", slow="dict(os.environ)")
        self.assertEqual((restart.output, restart.report), (["True"], None))

    def test_a_child_whose_imports_would_see_another_variable_is_spawned(self):
        show = "import slow; print(slow.MODE)"
        server = show + "; os.environ['MODE'] = 'worker'"
        restart = Restart(server, show, slow="MODE = os.getenv('MODE')")
        self.assertEqual(restart.output, ["None", "worker"])
        self.assert_warns(restart, True, "another MODE")

    def test_a_module_is_imported_under_the_variables_that_the_rank_had_set(self):
        server = "print(os.getenv('MODE')); os.environ['MODE'] = 'fast'; import slow; "
        restart = Restart(
            server + "print(slow.AHEAD, slow.MODE)", slow="MODE = os.getenv('MODE')"
        )
        self.assertEqual(
            (restart.output, restart.report), (["None", "True", "fast"], None)
        )


unittest.main()
