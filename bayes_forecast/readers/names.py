"""What people and training stacks call their columns, and which metric is meant."""

import re
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import lru_cache
from typing import Literal

from bayes_forecast.errors import InputError, option
from bayes_forecast.notes import listed
from bayes_forecast.runs.columns import PLAN_COLUMNS, PLAN_TEXTS

AXES = ("step", "tokens", "samples", "lr", "time")
PLAN_ROLES = (*PLAN_COLUMNS, "total_steps", "warmup_steps", "sequence_length")
LABELS = ("run", "seed", "state", "metric", *PLAN_TEXTS)

_ACTIVE = (
    "active_params active_parameters n_active_params num_active_params num_active_parameters params_active "
    "n_params_active activated_params activated_parameters N_active N_act Na"
)
# Besides its own name. Where a table has several names for one role, the earliest wins.
_OTHER_NAMES = dict.fromkeys((*PLAN_ROLES, "seed", "state", "value"), "") | {
    "run": "run_name name display_name run_id run_uuid rung model model_name experiment",
    "metric": "key tag",
    "event": "description label",
    "kind": "type",
    "step": "global_step train/global_step trainer/global_step train/step train_step optimizer_step "
    "iteration iter iter_num steps _step",
    "tokens": "tokens_seen seen_tokens n_tokens_seen num_input_tokens_seen consumed_tokens "
    "train/num_input_tokens_seen throughput/total_tokens train/tokens tokens_trained n_tokens num_tokens D",
    "samples": "consumed_samples samples_vs_steps",
    "lr": "learning_rate train/learning_rate train/lr optim/learning_rate optim/lr "
    "optim/learning_rate_group0 lr-AdamW lr-Adam",
    "time": "_timestamp timestamp wall_time datetime date",
    "params": f"{_ACTIVE} n_params num_params parameters n_parameters num_parameters parameter_count param_count "
    "model_size model_params N",
    "total_params": "total_parameters params_total n_params_total n_total_params num_total_params N_total N_tot",
    "total_tokens": "planned_tokens token_budget train_tokens training_tokens",
    "total_steps": "stop_after_steps max_steps num_train_steps train_iters max_iters num_iterations",
    "total_flops": "total_flop flops flop training_flops training_flop train_flops train_flop flops_budget "
    "flop_budget compute compute_budget training_compute C",
    "batch_tokens": "tokens_per_step batch_size_in_tokens batch_size_tokens tokens_per_batch",
    "sequence_length": "seq_len seq_length train_seq_len",
    "warmup_steps": "warmup_iters lr_warmup_iters",
    "final_lr_fraction": "min_lr_ratio",
    "schedule": "lr_schedule",
    "peak_lr": "max_lr peak_learning_rate max_learning_rate",
    "unique_tokens": "unique_data n_unique_tokens",
    "epochs": "num_epochs n_epochs",
}

_UNIT = re.compile(
    r"(.+?)[\s_(\[]+(?:in[ _])?(k|m|b|t|thousand|million|billion|trillion)s?[)\]]?", re.I
)
_UNIT_SIZES = {"k": 1e3, "m": 1e6, "b": 1e9, "t": 1e12}
_LOSS = re.compile(r"loss|perplexity|cross.?entropy|(?<![a-z])(?:ppl|bpb|nll|xent|ce)(?![a-z])")
_NOT_LOSS = re.compile(r"loss.?scale| vs samples$|__m(?:in|ax)$")
_ACCURACY = re.compile(
    r"accuracy|exact.?match|pass.?(?:@|at).?\w|(?<![a-z])(?:acc|em|f1|err|error|top.?\d)(?![a-z])"
)
_GAUGE = re.compile(r"norm|throughput|(?<![a-z])(?:mfu|tps)(?![a-z])")
# Matched against folded names.
_MODEL_SIZE = re.compile(
    r"(?!.*(norm|batch|step|grad|lr|mem|update|rms|mean|std|max|min|seq|buffer|cache|queue|window|world|data))"
    r".*(param|size|depth|width|layers|nlayer|dmodel|nembd|hidden).*"
)
# As in pythia-1.4b, gpt_1p3B or the active part of 30B-A3B; but not a count of tokens or a batch.
_SIZE_IN_NAME = re.compile(
    r"(?<![\d.])(?<!bs)(?<!tok)(?<!tokens)(a?)(\d+(?:[.p]\d+)?)([mb])(?![a-z\d]|.?tok)", re.I
)
_COLOUR = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")
_INVISIBLE = str.maketrans("\u00a0\u202f", "  ", "\0\ufeff\u200b")
_DEFUSED_FORMULA = re.compile(r"'+[=+\-@\t\r]")


def tidy_text(text: str) -> str:
    """A name without what saving added: colour codes, padding, the apostrophe that defuses a formula."""
    text = unicodedata.normalize("NFC", without_colour(text)).translate(_INVISIBLE).strip()
    return text[1:] if _DEFUSED_FORMULA.match(text) else text


def without_colour(text: str) -> str:
    return _COLOUR.sub("", text)


@lru_cache(maxsize=20_000)
def fold(name: str) -> str:
    """A name without case, spaces and punctuation. A leading underscore stays: `_step` is not `step`."""
    name = unicodedata.normalize("NFKC", name).strip().casefold()
    return "_" * name.startswith("_") + re.sub(r"[\W_]+", "", name)


_ROLES = {
    fold(name): (role, rank)
    for role, names in _OTHER_NAMES.items()
    for rank, name in enumerate([role, *names.split()])
}


def split_unit(name: str) -> tuple[str, float]:
    """Separate a heading such as `params (M)` into its name and the size of its unit."""
    match = _UNIT.fullmatch(name) if len(name) < 100 and fold(name) not in _ROLES else None
    if not match:
        return name, 1.0
    unit = match[2].lower()
    return match[1], _UNIT_SIZES["k" if unit == "thousand" else unit[0]]


def role_of(name: str) -> str | None:
    return _ROLES.get(fold(split_unit(name)[0]), (None,))[0]


def is_active_count(name: str) -> bool:
    return fold(split_unit(name)[0]) in map(fold, _ACTIVE.split())


def is_model_size(name: str) -> bool:
    """Whether a setting of this name, such as `depth` or `n_layer`, tells one model from another."""
    return bool(_MODEL_SIZE.fullmatch(fold(name)))


def size_in_name(name: str) -> float:
    """The count of parameters that a run's name suggests, or 0."""
    sizes = _SIZE_IN_NAME.findall(name)
    if not sizes:
        return 0.0
    _, number, unit = next((size for size in sizes[1:2] if size[0]), sizes[0])
    return float(round(float(number.lower().replace("p", ".")) * _UNIT_SIZES[unit.lower()]))


def is_loss(name: str) -> bool:
    lower = unicodedata.normalize("NFKC", name).casefold()
    return bool(_LOSS.search(lower)) and not _NOT_LOSS.search(lower)


def is_accuracy(name: str) -> bool:
    """Whether the name is plainly that of an accuracy or an error rate."""
    return bool(_ACCURACY.search(name.casefold())) and not _LOSS.search(name.casefold())


def is_measured(name: str) -> bool:
    """Whether a value in this column shows that the run got as far as its row."""
    return is_loss(name) or is_accuracy(name) or bool(_GAUGE.search(name.casefold()))


def is_summary(label: str) -> bool:
    """Whether a row's label marks a spreadsheet's totals rather than data."""
    return fold(label) in ("total", "totals", "grandtotal", "sum", "average")


def natural_order(text: object) -> list[str | int]:
    """A sort key that puts 9 before 10."""
    return [
        int(part) if index % 2 else part
        for index, part in enumerate(re.split(r"([0-9]+)", str(text)))
    ]


def how_to_name(role: str, theirs: str = "ITS_NAME") -> str:
    """How this user would say that a column of theirs plays a role."""
    flag = option("column")
    return f"{flag} {role}={theirs}" if flag.startswith("-") else option("columns", {role: theirs})


class NothingLoggedError(InputError):
    """A source is readable but does not hold the metric, as when a launch died before evaluating."""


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
    scores: bool = (
        False  # whether they are accuracies and the like, which an evaluation harness may hold
    )
    also: tuple[str, ...] = ()  # further names or globs
    expected: str | None = None  # breaks a tie when there is no `metric`
    purpose: Literal["ladder", "live", "plan", "events"] = "ladder"
    runs: tuple[str, ...] = ()  # a hint for sources that fetch run by run
    columns: tuple[tuple[str, str], ...] = ()  # a role, and the user's name for its column

    @property
    def losses(self) -> bool:
        return self.purpose in ("ladder", "live")

    @property
    def step_key(self) -> str | None:
        return dict(self.columns).get("step")

    def names(self, name: str) -> bool:
        """Whether this is a metric that the caller asked for."""
        return any(
            _matches(name, asked) for asked in (self.metric or self.expected, *self.also) if asked
        )

    def places(self, name: str) -> bool:
        """Whether this column says which run or checkpoint a row is."""
        return role_of(name) is not None or any(
            fold(name) == fold(theirs) for _, theirs in self.columns
        )

    def takes_extras(self, header: Sequence[str]) -> bool:
        """Whether a table's other columns may describe runs. Those of a history in a ladder.toml do not."""
        describes_runs = any(role_of(name) in ("run", "params", "total_flops") for name in header)
        return self.purpose in ("ladder", "plan") and (describes_runs or not self.runs)

    def choose(self, origin: str, available: Sequence[str]) -> list[str]:
        """The metrics to read among those that a source has."""
        losses = [name for name in available if is_loss(name)]
        exact = [
            name for name in available if name == (self.metric or self.expected) and not self.also
        ]
        found = exact or list(filter(self.names, available)) or ([] if self.metric else losses)
        if not found:
            missing = (
                f"no metric {listed(map(repr, [self.metric, *self.also]))}"
                if self.metric
                else "no `loss` column"
            )
            others = listed(available if self.many else losses or available, 30)
            advice = (
                f"Choose among these with {option('metric', 'NAME')}: {others}."
                if others
                else "Add one."
            )
            if available and not losses and any(map(is_accuracy, available)):
                advice += " An accuracy is forecast by `bayes-forecast accuracy` (`bf.forecast_accuracy`)."
            raise NothingLoggedError(f"{origin} has {missing}. {advice}", code="no_metric")
        if len(found) > 1 and not self.many:
            raise SeveralMetricsError(
                f"{origin} has several metrics: {listed(found, 30)}. Choose one, as in {option('metric', found[0])}.",
                found,
            )
        return found

    def find_roles(self, origin: str, header: Sequence[str]) -> dict[str, int]:
        """The position of the column that plays each role."""
        folded = [fold(split_unit(name)[0]) for name in header]
        told = {role: _position(origin, header, role, theirs) for role, theirs in self.columns}
        known = sorted(
            (*_ROLES[name], index) for index, name in enumerate(folded) if name in _ROLES
        )
        roles: dict[str, int] = {}
        sizes = []
        for role, _, index in known:
            # On its own, a lower-case d is more often a width than a token count.
            is_letter = (
                len(folded[index]) == 1
                and header[index].islower()
                and not {"n", "d"} <= set(folded)
            )
            if is_letter or role in told or index in told.values():
                continue
            if folded[roles.setdefault(role, index)] == folded[index] and roles[role] != index:
                raise InputError(
                    f"{origin} has two columns named {header[index]!r}. Remove or rename one.",
                    code="duplicate_column",
                )
            sizes += [index] * (role == "params")
        active = [index for index in sizes if is_active_count(header[index])]
        plain = [index for index in sizes if index not in active]
        if active and plain:  # as in N beside Na
            roles["params"] = active[0]
            roles.setdefault("total_params", plain[0])
        return roles | told


def named_columns(columns: Mapping[str, str] | None) -> tuple[tuple[str, str], ...]:
    """The user's names for columns, checked."""
    choices = ("run", "seed", "loss", "metric", *AXES, *PLAN_ROLES)
    if not isinstance(columns, Mapping | None):
        raise InputError(
            "Give columns as a dict, such as {'params': 'params_total'}.", code="bad_option"
        )
    for role, theirs in (columns or {}).items():
        if role not in choices:
            advice = (
                f"Did you mean {how_to_name(theirs, role)}?"
                if theirs in choices
                else f"Use: {listed(choices, 40)}."
            )
            raise InputError(
                f"{role!r} is not a column that is read. {advice}", code="unknown_column"
            )
    return tuple((role, str(theirs)) for role, theirs in (columns or {}).items())


def _position(origin: str, header: Sequence[str], role: str, theirs: str) -> int:
    alike = [index for index, name in enumerate(header) if fold(name) == fold(theirs)]
    if not alike:
        raise InputError(
            f"{origin} has no {theirs!r}, which was named as its {role}. It has: {listed(header, 30)}.",
            code="missing_column",
        )
    return header.index(theirs) if theirs in header else alike[0]


def _matches(name: str, asked: str) -> bool:
    if name != asked and re.search(r"[*?\[]", asked):
        return fnmatchcase(name.casefold(), asked.casefold()) and not _NOT_LOSS.search(
            name.casefold()
        )
    return fold(name) == fold(asked)
