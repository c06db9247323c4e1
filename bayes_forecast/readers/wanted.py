"""What the caller asks of a source: which metric, which columns play which role, which rows."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from typing import Literal, Self

from bayes_forecast.errors import InputError, option
from bayes_forecast.notes import listed
from bayes_forecast.readers.names import (
    AXES,
    PLAN_ROLES,
    bare_name,
    fold,
    is_accuracy,
    is_active_count,
    is_beside_a_loss,
    is_loss,
    is_measured,
    names_training,
    rank_in_role,
    role_of,
)
from bayes_forecast.readers.privacy import without_folders

type Columns = Mapping[str, str] | None
type Where = Mapping[str, object] | None

# Not a column: `--where repeats=first` chooses among several values at one checkpoint.
REPEATS = "repeats"
_REPEAT_CHOICES = ("first", "last", "mean")
_NAMEABLE_ROLES = ("run", "seed", "loss", "metric", *AXES, *PLAN_ROLES)
_MOST_OTHER_SERIES = 8  # a judgement: enough to see how far a run has got


class NothingLoggedError(InputError):
    """A source is readable but does not hold the metric, as when a launch died early."""


class SeveralMetricsError(InputError):
    """The user has to choose among `candidates`."""

    def __init__(self, message: str, candidates: Sequence[str] = ()) -> None:
        super().__init__(message, code="several_metrics")
        self.candidates = list(candidates)


@dataclass(frozen=True)
class Wanted:
    """What to take from a source, so that everything else can be left unread."""

    metric: str | None = None  # a name or a glob
    many: bool = False  # whether `metric` may match several
    also: tuple[str, ...] = ()  # further names or globs
    expected: str | None = None  # breaks a tie when there is no `metric`
    purpose: Literal["ladder", "live", "plan", "table"] = "ladder"
    runs: tuple[str, ...] = ()  # a hint for sources that fetch run by run
    columns: tuple[tuple[str, str], ...] = ()  # a role, and the user's name for its column
    where: tuple[tuple[str, tuple[str, ...]], ...] = ()  # a column, and the values to keep
    are_scores: bool = False  # of benchmarks, whose tables may name tasks and shots
    repeats: str | None = None
    until: float | None = None  # rows timed later are left out

    def told(self, columns: Columns, where: Where) -> Self:
        """Add the user's names for columns, and choice of rows."""
        named = dict(self.columns) | _checked_columns(columns)
        loss = named.pop("loss", None)
        conditions = dict(self.where) | _checked_where(where)
        repeats = self.repeats
        for choice in _REPEAT_CHOICES:
            if conditions.get(REPEATS) == (choice,):
                repeats = choice
                del conditions[REPEATS]
        return replace(
            self,
            metric=self.metric or loss,
            columns=tuple(named.items()),
            where=tuple(conditions.items()),
            repeats=repeats,
        )

    @property
    def reads_metrics(self) -> bool:
        return self.purpose in ("ladder", "live")

    @property
    def step_key(self) -> str | None:
        return dict(self.columns).get("step")

    @property
    def asked(self) -> list[str]:
        """The names and globs of the metrics that the caller spelt out."""
        return [name for name in (self.metric or self.expected, *self.also) if name]

    def asks_for(self, name: str) -> bool:
        return any(_matches(name, asked) for asked in self.asked)

    def mentions(self, name: str) -> bool:
        """Whether the user named this column, for a role or to choose rows by."""
        mentioned = [theirs for _, theirs in self.columns] + [column for column, _ in self.where]
        return fold(name) in map(fold, mentioned)

    def places(self, name: str) -> bool:
        """Whether this column says which run or checkpoint a row is."""
        return role_of(name) is not None or self.mentions(name)

    def knows(self, name: str) -> bool:
        return self.places(name) or is_loss(name) or self.asks_for(name)

    def columns_to_keep(self, names: Iterable[str], most_others: int) -> list[str]:
        """The columns that can matter. The choice for earlier names stands as more are met."""
        kept = []
        series = 0
        others = 0
        for name in names:
            metric = name.rpartition(" - ")[2]  # a W&B panel puts the run first
            is_asked = self.asks_for(name) or self.asks_for(metric)
            is_candidate = is_loss(name) and (not self.metric or names_training(metric))
            if is_asked or is_candidate or self.places(name) or fold(name) in ("epoch", "rank"):
                kept.append(name)
            elif metric.endswith(("__MIN", "__MAX")):
                if self.asks_for(metric[:-5]) or (is_loss(metric[:-5]) and not self.metric):
                    kept.append(name)
            elif is_measured(name):
                series += 1
                if series <= _MOST_OTHER_SERIES:
                    kept.append(name)
            elif others < most_others:
                others += 1
                kept.append(name)
        return kept

    def choose(self, origin: str, available: Sequence[str]) -> list[str]:
        """The metrics to read among those that a source has."""
        losses = [name for name in available if is_loss(name)]
        if len(self.asked) == 1 and self.asked[0] in available:
            return self.asked
        found = list(filter(self.asks_for, available))
        if not found and not self.metric:
            found = losses
        if not found:
            raise self._no_metric(origin, available, losses)
        if len(found) > 1 and not self.many:
            raise SeveralMetricsError(
                f"{origin} has several metrics: {listed(found, 30)}. "
                f"Choose one, as in {option('metric', found[0])}.",
                found,
            )
        return found

    def _no_metric(self, origin: str, available: Sequence[str], losses: list[str]) -> InputError:
        missing = "no `loss` column"
        if self.metric:
            missing = f"no metric {listed(map(repr, self.asked))}"
        choices = losses if losses and not self.many else available
        advice = "Add one."
        if choices:
            advice = f"Choose among these with {option('metric', 'NAME')}: {listed(choices, 30)}."
        if not losses and any(map(is_accuracy, available)):
            advice += (
                " An accuracy is forecast by `bayes-forecast accuracy` (`bf.forecast_accuracy`)."
            )
        return NothingLoggedError(f"{origin} has {missing}. {advice}", code="no_metric")

    def find_roles(self, origin: str, header: Sequence[str]) -> dict[str, str]:
        """The name of the column that plays each role."""
        told = {role: _named(origin, header, role, theirs) for role, theirs in self.columns}
        has_n_and_d = {"n", "d"} <= set(map(bare_name, header))
        candidates: dict[str, list[str]] = {}
        for name in header:
            role = role_of(name)
            # On its own, a lower-case d is more often a width than a token count.
            is_letter = len(bare_name(name)) == 1 and name.islower() and not has_n_and_d
            if role and not is_letter and role not in told and name not in told.values():
                candidates.setdefault(role, []).append(name)
        roles = {}
        for role, names in candidates.items():
            names.sort(key=rank_in_role)
            if len(names) > 1 and bare_name(names[0]) == bare_name(names[1]):
                raise two_columns(origin, names[0])
            roles[role] = names[0]
        sizes = candidates.get("params", [])
        active = [name for name in sizes if is_active_count(name)]
        plain = [name for name in sizes if name not in active]
        if active and plain:  # as in N beside Na
            roles["params"] = active[0]
            roles.setdefault("total_params", plain[0])
        return roles | told


def how_to_name(role: str, theirs: str = "ITS_NAME") -> str:
    """How this user would say that a column of theirs plays a role."""
    return _pair_option("columns", role, theirs)


def how_to_choose(column: str, value: str) -> str:
    """How this user would keep only the rows that have this value."""
    return _pair_option("where", column, value)


def two_columns(origin: str, name: str) -> InputError:
    message = f"{origin} has two columns named {name!r}. Remove or rename one."
    return InputError(message, code="duplicate_column")


def _pair_option(keyword: str, key: str, value: str) -> str:
    is_flag = option(keyword).startswith("-")
    return option(keyword, f"{key}={value}" if is_flag else {key: value})


def _checked_columns(columns: Columns) -> dict[str, str]:
    if not isinstance(columns, Mapping | None):
        message = "Give columns as a dict, such as {'params': 'params_total'}."
        raise InputError(message, code="bad_option")
    named = {role: str(theirs) for role, theirs in (columns or {}).items()}
    for role, theirs in named.items():
        if role in _NAMEABLE_ROLES:
            continue
        advice = f"Use: {listed(_NAMEABLE_ROLES, 40)}."
        if theirs in _NAMEABLE_ROLES:
            advice = f"Did you mean {how_to_name(theirs, role)}?"
        raise InputError(f"{role!r} is not a column that is read. {advice}", code="unknown_column")
    return named


def _checked_where(where: Where) -> dict[str, tuple[str, ...]]:
    if not isinstance(where, Mapping | None):
        raise InputError("Give where as a dict, such as {'dataset': 'web'}.", code="bad_option")
    conditions = {}
    for column, value in (where or {}).items():
        values = value if isinstance(value, list | tuple | set) else [value]
        conditions[str(column)] = tuple(map(str, values))
    return conditions


def _named(origin: str, header: Sequence[str], role: str, theirs: str) -> str:
    if theirs in header:
        return theirs
    for name in header:
        if fold(name) == fold(theirs):
            return name
    raise InputError(
        f"{origin} has no {theirs!r}, which was named as its {role}. It has: {listed(header, 30)}.",
        code="missing_column",
    )


def _matches(name: str, asked: str) -> bool:
    if name != asked and re.search(r"[*?\[]", asked):
        shown, pattern = (without_folders(text).casefold() for text in (name, asked))
        return fnmatchcase(shown, pattern) and not is_beside_a_loss(name)
    return fold(name) == fold(asked)
