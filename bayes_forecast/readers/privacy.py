"""How paths, addresses and cells are shown, so that nothing private leaves with a result."""

import hashlib
import os
import re
from collections.abc import Sequence
from pathlib import PurePosixPath, PureWindowsPath

_SECRET_COLUMN = re.compile(
    r"secret|passw|passphrase|credential|cookie|signature|webhook|api.?key|access.?key"
    r"|(?<![a-z])(?:auth|authorization|bearer|pwd|dsn|sas)(?![a-z])|(?<!per.)(?<![a-z])(?:token|key)$"
    r"|(?:hub|hf|api|auth|access|session|refresh)(?:token|.?tok$)|private.?key|(?<![a-z])pass$",
    re.I,
)
_LINK_OR_PATH = re.compile(
    r"://|(?:^|[\s=\"'(\[{,;|:])(?:~?/[^\s/]+/|[A-Za-z]:[\\/]|\\\\)|^/\S"
    r"|[^\s/:]:\S{0,500}@[A-Za-z][\w.-]*[:/]|\?\w+="  # a login or a query without its scheme
)
# As in a command line, an environment or a configuration.
_SETTING_NAME = re.compile(r"--([\w-]{1,100})[ =]|(?<![\w-])([\w-]+)[\"']? ?[=:]")
_ROOTED = re.compile(r"~?/|[A-Za-z]:[\\/]|\\\\")
_WORDS_BEFORE_A_PATH = re.compile(r"[\w .(\[-]+[ =(\[](?=~?/)")
_PARAMETER = re.compile(r"[?&;]\w+=")
_LOGIN = re.compile(r"[^/:]+:.*@")
# An absolute path may stand inside a name, as in `eval//data/sets/c4/loss`. One folder is too few
# to tell it from a name such as `/train/loss`.
_FOLDER = r"[^\s/\\,'\"]++(?: [\w.]++){0,4}[/\\]+"
_FOLDERS = re.compile(
    r"(?<![^\s='\"(\[{,;|:/_])(?!//)(?<!:/)(?:~?/|[A-Za-z]:[\\/]+|\\{2,})"
    rf"(?P<upper>(?:{_FOLDER})+)(?P<last>{_FOLDER})"
)
_BARE_METRIC = re.compile(r"(?:loss|ppl|perplexity|bpb|nll|acc|exact_match|f1)", re.I)


def shown_path(path: str | os.PathLike[str]) -> str:
    """A relative path as it was given, and an absolute one by its last part alone."""
    text = os.fspath(path)
    if _ROOTED.match(text):
        return PureWindowsPath(text).name or "the root folder"
    if _LOGIN.match(text):  # an address whose scheme was left out
        return shown_address(text)
    return text[:500]


def shown_address(address: str) -> str:
    """An address without its login and query. A password may hold any character, even @ or ?."""
    scheme, separator, rest = address.partition("://")
    if not separator or not re.fullmatch(r"[\w+.-]+", scheme):
        scheme = ""
        separator = ""
        rest = address
    login, _, place = rest.rpartition("@")
    if _PARAMETER.search(login):  # the last @ may be in a query, and then no part is safe
        place = "..."
    return scheme + separator + re.split(r"[?;]", place)[0]


def is_secret_column(name: str) -> bool:
    return bool(_SECRET_COLUMN.search(name))


def sets_a_secret(text: str) -> bool:
    """As `--token abc` and `API_KEY=abc` do."""
    return any(map(is_secret_column, map("".join, _SETTING_NAME.findall(text))))


def without_folders(text: str) -> str:
    """A name or a message with the folders of each absolute path as a digest.

    A name comes out the same whatever stands beside it, so that sources agree on it.
    """
    return _FOLDERS.sub(_hidden_folders, text)


def _hidden_folders(found: re.Match[str]) -> str:
    # Before a bare `loss` stands the data's own name, unless the path is as short as a home's.
    is_deep = len(re.findall(_FOLDER, found["upper"])) > 1
    kept = found["last"] if is_deep and _BARE_METRIC.match(found.string, found.end()) else ""
    folders = re.sub(r"[/\\]+", "/", found[0].removesuffix(kept))
    # In digits, since letters could spell a metric such as `ce`.
    return f"path-{int(_digest(folders), 16):010}/{kept}"


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:8]


def shown_cell(text: str) -> str:
    """Text with a link, an absolute path or a key as a digest, which still tells it apart."""
    if not _LINK_OR_PATH.search(text) and not sets_a_secret(text):
        return text
    return f"path-{_digest(text)}"


def shown_column(name: str) -> str:
    """The name of a column or a metric, without folders or a key."""
    return shown_cell(name) if sets_a_secret(name) else without_folders(name)


def shown_names(names: Sequence[str]) -> list[str]:
    """Runs' names. Paths and links keep only the last parts that tell them apart."""
    paths = {}
    leads = {}
    for name in names:
        if _LINK_OR_PATH.search(name) or _ROOTED.match(name):
            lead = _WORDS_BEFORE_A_PATH.match(name)
            leads[name] = lead[0] if lead else ""
            text = name.removeprefix(leads[name])
            if "://" in text or not _ROOTED.match(text):
                text = shown_address(text).rpartition("://")[2]
            paths[name] = PurePosixPath(text.replace("\\", "/").lstrip("~/")).parts
    if not paths:
        return list(names)
    for length in range(1, max(map(len, paths.values())) + 1):
        endings = {name: leads[name] + "/".join(parts[-length:]) for name, parts in paths.items()}
        if len(set(endings.values())) == len(endings):
            return [endings.get(name, name) for name in names]
    return [shown_cell(name) for name in names]
