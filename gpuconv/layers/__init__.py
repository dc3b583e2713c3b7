"""The layers that `check` and `bench` run: the built-in set, a file of them, or one shape. Free of torch."""
