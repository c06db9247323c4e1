"""Finds the command, runs it, and turns bad input into one message."""

import argparse
import errno
import io
import json
import logging
import os
import shlex
import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import NoReturn, TextIO

from bayes_forecast.cli import (
    accuracy,
    calibrate,
    compare,
    decisions,
    demo,
    diagnose,
    forecast,
    logs,
    models,
    track,
)
from bayes_forecast.errors import ON_COMMAND_LINE, ForecastWarning, InputError
from bayes_forecast.report.text import printable

COMMAND_MODULES = (
    demo,
    forecast,
    accuracy,
    diagnose,
    compare,
    calibrate,
    track,
    decisions,
    models,
    logs,
)
_STREAM_FAILURES = (errno.EPIPE, errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EBADF, errno.EIO)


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
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper) and stream.errors != "backslashreplace":
            stream.reconfigure(errors="replace")  # for a terminal that lacks some character
    in_shell = ON_COMMAND_LINE.set(True)
    try:
        try:
            return _run(words)
        finally:
            print(end="", flush=True)
    except BrokenPipeError:  # as in `| head`; the files are written by then
        _abandon(sys.stdout)
        return 141
    except OSError as problem:
        _abandon(sys.stdout)
        _complain(
            f"error: Cannot print the summary: {problem.strerror or problem}. Any result files are written."
        )
        return 2
    except KeyboardInterrupt:
        _complain("Interrupted. Earlier results are unchanged.")
        return 130
    finally:
        ON_COMMAND_LINE.reset(in_shell)


def _run(words: list[str]) -> int:
    parser = build_parser()
    args = parser.parse_args(words)
    if args.version:
        from bayes_forecast import __version__

        print(f"bayes-forecast {__version__}")
        return 0
    if "run" not in args:
        parser.error("give a command, such as demo or forecast")
    args.command_line = shlex.join([parser.prog, *map(_without_secrets, words)])
    try:
        # The summary shows every problem.
        with (
            _progress_on_stderr(),
            warnings.catch_warnings(action="ignore", category=ForecastWarning),
        ):
            return args.run(args) or 0
    except InputError as problem:
        failure = problem
    except MemoryError:
        failure = InputError(
            "There is not enough memory. Free some, or use a smaller input.", code="out_of_memory"
        )
    except OSError as problem:
        if not problem.filename and problem.errno in _STREAM_FAILURES:
            raise
        if not problem.filename and problem.errno != errno.ENOMEM:
            raise RuntimeError("A library failed.") from problem
        place = f" {str(problem.filename)[:500]}" if problem.filename else " the memory needed"
        failure = InputError(f"Cannot use{place}: {problem.strerror}.", code="system_error")
    _complain("error: " + "\n".join(map(printable, str(failure).splitlines())))
    if getattr(args, "json", False):
        print(json.dumps({"error": {"code": failure.code, "message": str(failure)}}, indent=2))
    return 2


def _complain(text: str) -> None:
    try:
        if sys.stderr:
            print(text, file=sys.stderr, flush=True)
    except OSError:
        _abandon(sys.stderr)


def _abandon(stream: TextIO) -> None:
    """Or Python would try the stream again at exit, and report that failure too."""
    with suppress(OSError, ValueError):
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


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
