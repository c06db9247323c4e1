"""Finds the command in the table, runs it, and turns bad input into one message."""

import argparse
import errno
import io
import logging
import os
import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, NoReturn, TextIO

import bayes_forecast as bf
from bayes_forecast.cli.commands import COMMANDS, Command, Stage
from bayes_forecast.cli.privacy import quoted_command, without_links
from bayes_forecast.cli.steps import Call, print_json
from bayes_forecast.errors import ON_COMMAND_LINE, ForecastWarning, InputError
from bayes_forecast.formatting import printable

PROGRAM = "bayes-forecast"
PURPOSE = "Credible intervals for a pretraining run's loss, from a ladder of small runs."
BAD_INPUT = 2
INTERRUPTED = 130
BROKEN_PIPE = 141
_STREAM_FAILURES = (errno.EPIPE, errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EBADF, errno.EIO)


class UsageError(Exception):
    """Words that are no command."""


class Parser(argparse.ArgumentParser):
    def __init__(self, **settings: Any) -> None:
        # An abbreviation that works today would break when a later release adds a flag.
        super().__init__(allow_abbrev=False, argument_default=argparse.SUPPRESS, **settings)

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message.rstrip('.')}. See `{self.prog} --help`.")


def build_parser() -> argparse.ArgumentParser:
    parser = Parser(
        prog=PROGRAM,
        usage="%(prog)s COMMAND ...",
        description=f"{PURPOSE}\n\n{_commands_by_stage()}",
        epilog=f"Start with `{PROGRAM} demo`. Every command has its own --help.",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="store_true", help="print the version and exit")
    subparsers = parser.add_subparsers(
        prog=PROGRAM, dest="command", metavar="COMMAND", help=argparse.SUPPRESS
    )
    for command in COMMANDS.values():
        subparser = subparsers.add_parser(
            command.name,
            description=f"{command.help[0].upper()}{command.help[1:]}.",
            epilog=f"example: {PROGRAM} {command.name} {command.example}",
        )
        _add_flags(subparser, command)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper) and stream.errors != "backslashreplace":
            stream.reconfigure(errors="replace")  # for a terminal that lacks some character
    in_shell = ON_COMMAND_LINE.set(True)
    try:
        try:
            return _answer(words)
        finally:
            print(end="", flush=True)
    except BrokenPipeError:  # as in `| head`; the files are written by then
        _abandon(sys.stdout)
        return BROKEN_PIPE
    except OSError as problem:
        _abandon(sys.stdout)
        cause = problem.strerror or problem
        _complain(f"error: Cannot print the summary: {cause}. Any result files are written.")
        return BAD_INPUT
    except KeyboardInterrupt:
        _complain("Interrupted. Earlier results are unchanged.")
        return INTERRUPTED
    finally:
        ON_COMMAND_LINE.reset(in_shell)


def _commands_by_stage() -> str:
    width = max(map(len, COMMANDS)) + 2
    lines = []
    for stage in Stage:
        lines.append(f"\n{stage.value}:")
        for command in COMMANDS.values():
            if command.stage is stage:
                lines.append(f"  {command.name:{width}}{command.help}")
    return "\n".join(lines).lstrip()


def _add_flags(parser: argparse.ArgumentParser, command: Command) -> None:
    titles = dict.fromkeys(flag.group for flag in command.flags)
    groups = {title: parser.add_argument_group(title) if title else parser for title in titles}
    for flag in command.flags:
        help_text = flag.help.replace("%", "%%")
        groups[flag.group].add_argument(flag.name, help=help_text, **flag.settings)


def _answer(words: list[str]) -> int:
    parser = build_parser()
    try:
        given = vars(parser.parse_args(words))
        if given.get("version"):
            print(f"{PROGRAM} {bf.__version__}")
            return 0
        if not given.get("command"):
            parser.error("give a command, such as demo or forecast")
    except UsageError as problem:
        _complain(f"error: {printable(without_links(str(problem), words))}")
        raise SystemExit(BAD_INPUT) from None

    command = COMMANDS[given.pop("command")]
    secret_flags = [flag.name for flag in command.flags if flag.secret]
    output = {name: given.pop(name) for name in ("out", "overwrite", "json") if name in given}
    call = Call(given, quoted_command([PROGRAM, *words], secret_flags), **output)
    try:
        with _system_failures_as_bad_input():
            return _run(command, call)
    except InputError as failure:
        message = without_links(str(failure), words)
        _complain("error: " + "\n".join(map(printable, message.splitlines())))
        if call.json:
            print_json({"error": {"code": failure.code, "message": message}})
        return BAD_INPUT


def _run(command: Command, call: Call) -> int:
    with _progress_on_stderr(), warnings.catch_warnings():
        warnings.simplefilter("ignore", ForecastWarning)  # the summary shows every problem
        if command.presenter:
            call.check_folder(command.presenter)
        outcome = command.run(call)
        if outcome is None or isinstance(outcome, int):
            return outcome or 0
        call.deliver(outcome)
        return 0


@contextmanager
def _system_failures_as_bad_input() -> Iterator[None]:
    try:
        yield
    except MemoryError:
        message = "There is not enough memory. Free some, or use a smaller input."
        raise InputError(message, "out_of_memory") from None
    except OSError as problem:
        if problem.filename:
            subject = str(problem.filename)[:500]
        elif problem.errno == errno.ENOMEM:
            subject = "the memory needed"
        elif problem.errno in _STREAM_FAILURES:
            raise
        else:
            raise RuntimeError("A library failed.") from problem
        raise InputError(f"Cannot use {subject}: {problem.strerror}.", "system_error") from None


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


@contextmanager
def _progress_on_stderr() -> Iterator[None]:
    log = logging.getLogger("bayes_forecast")
    handler = logging.StreamHandler()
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
