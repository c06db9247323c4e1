"""The `allocate`, `target`, `speedup` and `next-rung` commands."""

import argparse


def add_commands(commands: argparse._SubParsersAction) -> None:
    pass
