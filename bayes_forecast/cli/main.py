"""Finds the command, runs it, and turns bad input into one message."""

import argparse
import logging
import os
import shlex
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NoReturn

from bayes_forecast.cli import compare, decisions, demo, diagnose, forecast, logs, models, track
from bayes_forecast.errors import ON_COMMAND_LINE, InputError
from bayes_forecast.report.text import printable

COMMAND_MODULES = (demo, forecast, diagnose, compare, track, decisions, models, logs)


class Parser(argparse.ArgumentParser):
    def __init__(self, **settings: object) -> None:
        # An abbreviation that works today would break when a later release adds a flag.
        super().__init__(allow_abbrev=False, **settings)  # type: ignore[arg-type]

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"error: {printable(message).rstrip('.')}. See `{self.prog} --help`.\n")


def build_parser() -> argparse.ArgumentParser:
    parser = Parser(
        prog="bayes-forecast",
        description="Credible intervals for a pretraining run's loss, from a ladder of small runs.",
        epilog="Start with `bayes-forecast demo`. Every command has its own --help.",
    )
    parser.add_argument("--version", action="store_true", help="print the version and exit")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND")
    for module in COMMAND_MODULES:
        module.add_commands(commands)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    parser = build_parser()
    args = parser.parse_args(words)
    if args.version:
        from bayes_forecast import __version__

        print(f"bayes-forecast {__version__}")
        return 0
    if "run" not in args:
        parser.error("give a command, such as demo or forecast")
    args.command_line = shlex.join([parser.prog, *map(_without_secrets, words)])
    in_shell = ON_COMMAND_LINE.set(True)
    try:
        with _progress_on_stderr():
            return args.run(args) or 0
    except InputError as problem:
        print("error:", "\n".join(map(printable, str(problem).splitlines())), file=sys.stderr)
        return 2
    except BrokenPipeError:  # as in `| head`; the files are written by then
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except KeyboardInterrupt:
        print("Interrupted. Earlier results are unchanged.", file=sys.stderr)
        return 130
    finally:
        ON_COMMAND_LINE.reset(in_shell)


def _without_secrets(word: str) -> str:
    """Reports quote the command, and a link can carry a password or a key."""
    scheme, slashes, rest = word.partition("://")
    if not slashes:
        return word
    host, slash, path = rest.partition("?")[0].partition("/")
    return f"{scheme}://{host.rpartition('@')[2]}{slash}{path}"


@contextmanager
def _progress_on_stderr() -> Iterator[None]:
    log, handler = logging.getLogger("bayes_forecast"), logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(message)s ..."))
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    log.propagate = False
    try:
        yield
    finally:
        log.removeHandler(handler)
        log.setLevel(logging.NOTSET)
        log.propagate = True
