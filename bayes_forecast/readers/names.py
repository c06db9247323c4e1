"""What people and training stacks call their columns, and which metric is meant."""

import re
import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import lru_cache

from bayes_forecast.errors import InputError

# Where a table has several names for one role, the earliest here wins.
_USUAL_NAMES = {
    "run": "run run_name name display_name run_id run_uuid rung model model_name experiment",
    "seed": "seed",
    "state": "state",
    "metric": "metric key tag",
    "value": "value",
    "event": "event description label",
    "kind": "kind type",
    "step": "step global_step train/global_step trainer/global_step train/step train_step optimizer_step "
    "iteration iter iter_num steps _step",
    "tokens": "tokens tokens_seen seen_tokens n_tokens_seen num_input_tokens_seen consumed_tokens "
    "train/num_input_tokens_seen throughput/total_tokens train/tokens tokens_trained n_tokens num_tokens D",
    "samples": "consumed_samples samples_vs_steps",
    "lr": "lr learning_rate train/learning_rate train/lr optim/learning_rate optim/lr "
    "optim/learning_rate_group0 lr-AdamW lr-Adam",
    "params": "params active_params active_parameters n_active_params n_params num_params parameters "
    "n_parameters num_parameters parameter_count param_count model_size N",
    "total_params": "total_params total_parameters",
    "total_tokens": "total_tokens planned_tokens token_budget train_tokens training_tokens",
    "total_steps": "total_steps stop_after_steps max_steps num_train_steps train_iters max_iters",
    "total_flops": "total_flops flops training_flops train_flops compute C",
    "batch_tokens": "batch_tokens tokens_per_step batch_size_in_tokens batch_size_tokens tokens_per_batch",
    "sequence_length": "sequence_length seq_len seq_length train_seq_len",
    "warmup_tokens": "warmup_tokens",
    "warmup_steps": "warmup_steps warmup_iters lr_warmup_iters",
    "final_lr_fraction": "final_lr_fraction min_lr_ratio",
    "decay_fraction": "decay_fraction",
    "schedule": "schedule lr_schedule",
}
AXES = ("step", "tokens", "samples", "lr")
COUNTS = ("params", "total_params", "total_tokens", "total_steps", "batch_tokens", "sequence_length")
PLAN_ROLES = (
    *COUNTS,
    *("total_flops", "warmup_tokens", "warmup_steps", "final_lr_fraction", "decay_fraction", "schedule"),
)

_UNIT = re.compile(r"(.+?)[\s_(\[]+(?:in[ _])?(k|m|b|t|thousand|million|billion|trillion)s?[)\]]?", re.I)
_UNIT_SIZES = {"k": 1e3, "m": 1e6, "b": 1e9, "t": 1e12}
_LOSS_WORDS = re.compile(r"loss|perplexity|cross.?entropy|(?<![a-z])(?:ppl|bpb|nll|xent|ce)(?![a-z])")
_NOT_LOSSES = re.compile(r"loss.?scale| vs samples$|__m(?:in|ax)$")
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


_ROLES = {fold(name): (role, rank) for role, names in _USUAL_NAMES.items() for rank, name in enumerate(names.split())}


def split_unit(name: str) -> tuple[str, float]:
    """Separate a heading such as `params (M)` into its name and the size of its unit."""
    match = _UNIT.fullmatch(name) if len(name) < 100 else None
    if not match or fold(match[1]) not in _ROLES:
        return name, 1.0
    unit = match[2].lower()
    return match[1], _UNIT_SIZES["k" if unit == "thousand" else unit[0]]


def role_of(name: str) -> str | None:
    return _ROLES.get(fold(split_unit(name)[0]), (None,))[0]


def is_loss(name: str) -> bool:
    lower = unicodedata.normalize("NFKC", name).casefold()
    return bool(_LOSS_WORDS.search(lower)) and not _NOT_LOSSES.search(lower)


def is_summary(label: str) -> bool:
    """Whether a row's label marks a spreadsheet's totals rather than data."""
    return fold(label) in ("total", "totals", "grandtotal", "sum", "average")


def listing(names: Iterable[object], most: int = 12) -> str:
    shown = [str(name)[:120] for name in names]
    more = f" and {len(shown) - most:,} more" if len(shown) > most else ""
    return ", ".join(shown[:most]) + more


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


class NothingLoggedError(InputError):
    """A source is readable but does not hold the metric, as when a launch died before evaluating."""


class SeveralMetricsError(InputError):
    """The user has to choose among `candidates`."""

    def __init__(self, message: str, candidates: Sequence[str] = ()) -> None:
        super().__init__(message)
        self.candidates = list(candidates)


@dataclass(frozen=True)
class Wanted:
    """What to take from a source, so that everything else can be left unread."""

    metric: str | None = None  # a name or a glob
    many: bool = False  # whether `metric` may match several
    expected: str | None = None  # breaks a tie when there is no `metric`
    losses: bool = True  # false for a plan or events
    runs: tuple[str, ...] = ()  # a hint for sources that fetch run by run
    step_key: str | None = None
    tokens_key: str | None = None

    def names(self, name: str) -> bool:
        """Whether this is a metric that the caller asked for."""
        asked = self.metric or self.expected
        if not asked or name == asked:
            return name == asked
        if re.search(r"[*?\[]", asked):
            return fnmatchcase(name.casefold(), asked.casefold()) and not _NOT_LOSSES.search(name.casefold())
        return fold(name) == fold(asked)

    def places(self, name: str) -> bool:
        """Whether this column says which run or checkpoint a row is."""
        return role_of(name) is not None or name in (self.step_key, self.tokens_key)

    def choose(self, origin: str, available: Sequence[str]) -> list[str]:
        """The metrics to read among those that a source has."""
        losses = [name for name in available if is_loss(name)]
        asked = self.metric or self.expected
        found = [name for name in available if name == asked] or list(filter(self.names, available))
        if not found and not self.metric:
            found = losses
        if not found:
            missing = f"no metric {self.metric!r}" if self.metric else "no `loss` column"
            others = listing(losses or available, 30)
            advice = f"Choose among these with --metric: {others}." if others else "Add one."
            raise NothingLoggedError(f"{origin} has {missing}. {advice}")
        if len(found) > 1 and not self.many:
            raise SeveralMetricsError(
                f"{origin} has several metrics: {listing(found, 30)}. Choose one with --metric.", found
            )
        return found

    def find_roles(self, origin: str, header: Sequence[str]) -> dict[str, int]:
        """The position of the column that plays each role."""
        folded = [fold(split_unit(name)[0]) for name in header]
        known = sorted((*_ROLES[name], index) for index, name in enumerate(folded) if name in _ROLES)
        roles: dict[str, int] = {}
        for role, _, index in known:
            # On its own, a lower-case d is more often a width than a token count.
            if len(folded[index]) == 1 and header[index].islower() and not {"n", "d"} <= set(folded):
                continue
            if folded[roles.setdefault(role, index)] == folded[index] and roles[role] != index:
                raise InputError(f"{origin} has two columns named {header[index]!r}. Remove or rename one.")
        for role, name in (("step", self.step_key), ("tokens", self.tokens_key)):
            if name is None:
                continue
            if name not in header:
                raise InputError(f"{origin} has no {name!r}, the {role}_key. It has: {listing(header, 30)}.")
            roles = {other: index for other, index in roles.items() if header[index] != name}
            roles[role] = header.index(name)
        return roles
