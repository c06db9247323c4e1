"""Share `where` among a ladder, its scores and a live log: each takes the conditions it can."""

from collections.abc import Callable, Mapping

from bayes_forecast.errors import InputError, option
from bayes_forecast.readers import Where


class Selection:
    """The conditions of `where`, and which of them some source has had a column for."""

    def __init__(self, where: Where = None) -> None:
        if not isinstance(where, Mapping | None):
            raise InputError("Give where as a dict, such as {'shots': 5}.", "bad_option")
        self._conditions = dict(where or {})
        self._used: set[str] = set()

    def read[T](self, reader: Callable[..., T], without: str | None = None) -> T:
        """Call `reader(where=...)` with the conditions whose columns its source has."""
        conditions = {name: value for name, value in self._conditions.items() if name != without}
        try:
            result = reader(where=conditions)
        except InputError as error:
            if error.code != "missing_column" or not conditions:
                raise
            conditions = {name: conditions[name] for name in conditions if self._fits(reader, name)}
            result = reader(where=conditions)
        self._used.update(conditions)
        return result

    def _fits(self, reader: Callable[..., object], name: str) -> bool:
        try:
            reader(where={name: self._conditions[name]})
        except InputError as error:
            return error.code != "missing_column"
        return True

    def shots(self) -> int | None:
        """The number of shots that is chosen among a harness's results."""
        if "shots" not in self._conditions:
            return None
        value = self._conditions["shots"]
        text = ",".join(map(str, value)) if isinstance(value, list | tuple) else str(value)
        if not text.isdecimal():
            message = f"shots is {text!r} in {option('where')}. Give one whole number."
            raise InputError(message, "bad_option")
        self._used.add("shots")
        return int(text)

    def require_all_used(self) -> None:
        for name in self._conditions:
            if name not in self._used:
                message = f"Nothing that is read here has a column {name!r} to choose rows by."
                raise InputError(message, "missing_column")
