"""What was typed, as an output may quote it: without an absolute path or any secret of a link."""

import os
import re
import shlex
from collections.abc import Collection, Sequence
from pathlib import Path, PurePath

HIDDEN = "..."
# A key can be in any part of a link, and a password can hold any character: only the scheme stays.
_LINK = re.compile(r"://.*", re.DOTALL)


def quoted_command(words: Sequence[str], secret_flags: Collection[str] = ()) -> str:
    """The command line, for a report."""
    shown = []
    for previous, word in zip(["", *words], words, strict=False):
        name, equals, value = word.partition("=")
        if previous in secret_flags:
            shown.append(HIDDEN)
        elif equals and name in secret_flags:
            shown.append(f"{name}={HIDDEN}")
        elif "://" in word:
            shown.append(_without_link(word))
        elif equals and not PurePath(word).is_absolute():
            shown.append(f"{name}={shown_path(value)}")
        else:
            shown.append(shown_path(word))
    return shlex.join(shown)


def shown_path(path: str | Path) -> str:
    """A path from the working folder if it lies inside that, and otherwise by its last name."""
    absolute = PurePath(path)
    if not absolute.is_absolute():
        return str(path)
    if absolute.is_relative_to(Path.cwd()):
        return str(absolute.relative_to(Path.cwd()))
    return f"{HIDDEN}/{absolute.name}"


def openable_path(path: Path) -> str:
    """A path that is not absolute, and that a program in the same working folder can open."""
    if not path.is_absolute() or path.drive != Path.cwd().drive:
        return str(path)
    return os.path.relpath(path)


def without_links(message: str, words: Sequence[str]) -> str:
    """An error message without the links and absolute paths among the words that were typed."""
    for word in sorted(words, key=len, reverse=True):
        _, slashes, rest = word.partition("://")
        if slashes and rest:
            for spelling in (rest, repr(rest)[1:-1], str(PurePath(rest)).lstrip("/")):
                message = message.replace(spelling, HIDDEN)
            continue
        path = Path(word.partition("=")[2] if word.startswith("--") else word)
        if path.is_absolute() and path.name:
            whole = re.compile(rf"(?<![\w./]){re.escape(str(path))}(?![\w-])")
            message = shown_path(path).join(whole.split(message))
    return message


def _without_link(word: str) -> str:
    return _LINK.sub(f"://{HIDDEN}", word)
