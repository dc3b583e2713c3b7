"""A clock for testing the benchmark's logic without timing anything."""

from functools import partial

import torch


class ScriptedClock:
    """Runs what it is given, and reports `seconds(name, round)` for a replay and `wall_seconds` for an eager run."""

    cache_bytes = 1024

    def __init__(self, seconds=lambda name, round_: 1e-3, wall_seconds=2e-3, device="cpu"):
        self.seconds, self.wall_seconds, self.device = seconds, wall_seconds, torch.device(device)
        self.replayed = []

    def __enter__(self):
        return self

    def __exit__(self, *error):
        pass

    def _read(self, name):
        self.replayed.append(name)
        return self.seconds(name, self.replayed.count(name) - 1)

    def replay(self, runs):
        for run in runs.values():
            run()
        return {name: partial(self._read, name) for name in runs}

    def wall(self, run):
        run()
        return self.wall_seconds
