"""The error and the warning that users are meant to see, and how both name an option."""

import shlex
from contextvars import ContextVar

ON_COMMAND_LINE = ContextVar("on_command_line", default=False)
_FLAGS = {
    "priors": "--prior",
    "intervals": "--interval",
    "models": "--model",
    "options": "--option",
    "columns": "--column",
}


class InputError(ValueError):
    """Input that cannot be used. The message names the place, the cause and the remedy.

    Attributes
    ----------
    code : str
        The kind of fault. Unlike the message, it stays the same from release to release.

    Examples
    --------
    >>> try:
    ...     bf.load_model("no such model")
    ... except bf.InputError as error:
    ...     print(error.code)
    unknown_model
    """

    def __init__(self, message: str, code: str = "bad_input") -> None:
        super().__init__(message)
        self.code = code


class ForecastWarning(UserWarning):
    """A check found a problem, so the result should not be relied on as it stands.

    Attributes
    ----------
    code : str
        The code of the finding.

    Examples
    --------
    >>> import warnings
    >>> with warnings.catch_warnings(action="error", category=bf.ForecastWarning):
    ...     fit = bf.fit("ladder.csv")
    """

    def __init__(self, message: str, code: str = "problem") -> None:
        super().__init__(message)
        self.code = code


def option(keyword: str, value: object = None) -> str:
    """An option as this user would type it: `--total-tokens 18T`, or `total_tokens='18T'`."""
    if not ON_COMMAND_LINE.get():
        return f"{keyword}=" if value is None else f"{keyword}={value!r}"
    flag = _FLAGS.get(keyword, f"--{keyword.replace('_', '-')}")
    if value is None or value is True:
        return flag
    values = value if isinstance(value, list) else [value]
    return " ".join(f"{flag} {shlex.quote(str(each))}" for each in values)
