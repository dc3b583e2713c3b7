"""Our own runs: the whole validation on a GPU, and the speed checks that need none."""
