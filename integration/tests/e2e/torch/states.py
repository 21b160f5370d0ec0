"""Saves and restores with no supervisor."""

import unittest
from pathlib import Path

import numpy
import ringkeeper
import torch


def round_trip(state, own=None):
    with ringkeeper.Checkpoints("round-trip") as checkpoints:
        checkpoints.save(7, state, own)
    return ringkeeper.Checkpoints("round-trip").restore()


class States(unittest.TestCase):
    def test_tensors_keep_their_values_shapes_and_types(self):
        grid = torch.arange(6).reshape(2, 3)
        dtypes = [
            torch.bool,
            torch.int8,
            torch.bfloat16,
            torch.float64,
            torch.complex64,
        ]
        tensors = [grid.T, grid[1], grid[0, 1], grid[:0], *map(grid.to, dtypes)]
        arrays = [
            numpy.arange(6.0).reshape(2, 3).T,
            numpy.array(3),
            numpy.arange(4, dtype=">i4"),
        ]
        restored = round_trip(
            {"tensors": tensors, "arrays": arrays}, {"rng": torch.get_rng_state()}
        )
        torch.testing.assert_close(restored.state["tensors"], tensors, rtol=0, atol=0)
        for after, before in zip(restored.state["arrays"], arrays, strict=True):
            self.assertEqual(
                (after.shape, after.tolist()), (before.shape, before.tolist())
            )
        self.assertTrue(restored.own["rng"].equal(torch.get_rng_state()))
        self.assertEqual(restored.step, 7)

    def test_the_rest_comes_back_as_it_was(self):
        state = {0: (1, 2.5), "0": [None, True, "\0é", b"\xff"], (1, 2): {}}
        state |= {"best": float("inf"), "big": 2**80, "mean": numpy.float32(0.1)}
        self.assertEqual(repr(round_trip(state).state), repr(state))

    def test_a_module_loads_and_like_names_stay_apart(self):
        module = torch.nn.BatchNorm1d(2).state_dict()
        state = round_trip({"a": module, "a.weight": torch.zeros(1)}).state
        self.assertEqual(state["a"]._metadata, module._metadata)
        self.assertEqual(
            (state["a"]["weight"].tolist(), state["a.weight"].tolist()), ([1, 1], [0])
        )

    def test_what_cannot_be_saved_is_named(self):
        for value in (print, numpy.array(["text"]), torch.eye(2).to_sparse()):
            with self.assertRaisesRegex(TypeError, "outer.inner is"):
                round_trip({"outer": {"inner": value}})

    def test_a_save_is_a_copy_and_damage_falls_back(self):
        weights = torch.zeros(1000)
        with ringkeeper.Checkpoints("damaged") as checkpoints:
            self.assertIsNone(checkpoints.restore())
            for step in (1, 2):
                checkpoints.save(step, {"weights": weights.fill_(step)})
                weights.fill_(-1)
                checkpoints.wait()
        older, newer = sorted(Path("damaged/packs").iterdir())
        newer.write_bytes(b"rubbish")
        restored = ringkeeper.Checkpoints("damaged").restore()
        self.assertEqual(
            (restored.step, restored.state["weights"].unique().tolist()), (1, [1])
        )
        older.unlink()
        with self.assertRaisesRegex(ringkeeper.CheckpointError, "none can be restored"):
            ringkeeper.Checkpoints("damaged").restore()

    def test_the_loop_runs_once_and_passes_errors_on(self):
        def work(ring):
            with ringkeeper.busy():
                ringkeeper.progress()
            return ring.size, torch.distributed.get_world_size()

        self.assertEqual(ringkeeper.run(work, "gloo"), (1, 1))
        with self.assertRaises(ZeroDivisionError):
            ringkeeper.run(lambda ring: 1 / 0, "gloo")
        self.assertFalse(torch.distributed.is_initialized())


unittest.main()
