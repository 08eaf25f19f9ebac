"""The command line. Commands import their jobs when they run, so that `--help` is quick."""

from attnbench.cli.app import main

__all__ = ["main"]
