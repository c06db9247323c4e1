"""A plan as a list of phases, each with its learning rate and perhaps another data mix.

A named schedule is shorthand for phases. Tables, flags and saved fits carry phases as one line of
text, which is parsed once.
"""

import math
import shlex
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import pairwise

import numpy as np

from bayes_forecast.errors import InputError
from bayes_forecast.formatting import format_count
from bayes_forecast.runs.columns import Plan, PlanView, parse_range, range_text
from bayes_forecast.runs.numbers import parse_number
from bayes_forecast.runs.schedules import (
    GRID,
    LearningRate,
    memory_of,
    named_settings,
    warmup_share,
)

# The rate that each kind ends at unless it says otherwise; None holds the rate where it stands.
KINDS = {"warmup": 1.0, "stable": None, "decay": 0.0, "rewarm": 1.0, "extension": None}
SHAPES = ("linear", "cosine", "sqrt", "exponential")
ENDS = ("until", "tokens", "until_step", "steps")
KEYS = (*ENDS, "lr", "shape", "horizon", "mix", "mix_effect")
UNNAMED_MIX = "new mix"  # the mix that phase_start_tokens turns to
ROUNDING = 1e-3  # 18T is written for 18.005T

# Judgements on rates over the peak. Outside these, a value is the rate itself or a slip.
LEAST_JUMP_TARGET = 0.005
LEAST_FIRST_RATE = 0.05
MOST_RATE = 10.0
MOST_PLANNED_RATE = 1.5  # a judgement: no ladder shows whether a run survives more

MOST_PIECES = 40  # straight ones that stand for a logged rate
PIECE_TOLERANCE = 0.001  # of the peak; a judgement: it moves the loss by under 0.01%


@dataclass(frozen=True)
class Phase:
    """One stretch of a run, from where the phase before it ends.

    A `stable` phase or an `extension` runs at `lr` throughout. The others go from the rate as it
    stands to `lr`, which they reach at `until`, or at `horizon` had they not been cut short.
    """

    kind: str
    until: float  # tokens seen at its end
    lr: float  # over the peak
    shape: str = "linear"
    horizon: float | None = None
    mix: str = ""  # the data mix that it turns to, if it changes
    mix_effect: tuple[float, float] | None = None

    @property
    def is_constant(self) -> bool:
        return KINDS[self.kind] is None

    def rate(self, tokens: np.ndarray, start: float, before: float) -> np.ndarray:
        """The rate at `tokens`, if the phase starts at `start` tokens from the rate `before`."""
        if self.is_constant:
            return np.full(np.shape(tokens), self.lr)
        length = (self.horizon or self.until) - start
        done = np.clip((tokens - start) / length, 0, 1)
        if self.shape == "exponential":
            return before ** (1 - done) * self.lr**done
        if self.shape == "cosine":
            done = (1 - np.cos(np.pi * done)) / 2
        elif self.shape == "sqrt":
            done = np.sqrt(done)
        return before + (self.lr - before) * done

    def last_rate(self, start: float, before: float) -> float:
        """The rate at which the phase ends."""
        if self.horizon is None:
            return self.lr
        return float(self.rate(np.array(self.until), start, before))


@dataclass(frozen=True)
class MixChange:
    """Training on the mix `name` from `start` to `end` tokens, with the stated `effect` if any."""

    name: str
    start: float
    end: float
    effect: tuple[float, float] | None = None


def stated_phases(plan: PlanView) -> tuple[Phase, ...]:
    """The plan's own `phases`, given as text or as phases; none if it has a named schedule."""
    phases = plan.get("phases")
    if not phases:
        return ()
    if isinstance(phases, tuple) and isinstance(phases[0], Phase):
        return phases
    # NaN never equals itself, so None stands for it in the cache's key.
    batch, total = (plan.get(name, math.nan) for name in ("batch_tokens", "total_tokens"))
    return _parsed(as_text(phases), batch if batch > 0 else None, total if total > 0 else None)


@lru_cache(maxsize=4096)
def _parsed(text: str, batch: float | None, total: float | None) -> tuple[Phase, ...]:
    return parse_phases(text, batch or math.nan, total or math.nan)


def phases_of(plan: PlanView, rate: LearningRate | None = None) -> tuple[Phase, ...]:
    """Any plan as phases: its own, else straight pieces through a logged `rate`, else its name."""
    stated = stated_phases(plan)
    if stated:
        return stated
    if rate is None or np.array_equal(rate.decay, rate_of(plan).decay):
        return _named_phases(plan, plan["total_tokens"])
    return _straight_pieces(rate, plan["total_tokens"])


def _named_phases(plan: PlanView, total: float) -> tuple[Phase, ...]:
    schedule, final, decay_share = named_settings(plan)
    warmup = Phase("warmup", warmup_share(plan) * total, 1.0)
    if schedule == "constant":
        return (warmup, Phase("stable", total, 1.0))
    decay = Phase("decay", total, final, "cosine" if schedule == "cosine" else "linear")
    stable_until = (1 - max(decay_share, 1e-9)) * total
    if schedule == "wsd" and stable_until > warmup.until:
        return (warmup, Phase("stable", stable_until, 1.0), decay)
    return (warmup, decay)


def _straight_pieces(rate: LearningRate, total: float) -> tuple[Phase, ...]:
    """Add a corner wherever the pieces so far miss the rate most."""
    warmed_up = int(np.argmax(rate.applied >= rate.decay * (1 - 1e-9)))
    corners = [min(max(warmed_up, 1), len(GRID) - 2), len(GRID) - 1]
    while len(corners) <= MOST_PIECES:
        misses = np.abs(np.interp(GRID, GRID[corners], rate.decay[corners]) - rate.decay)
        misses[: corners[0]] = 0
        if misses.max() < PIECE_TOLERANCE:
            break
        corners = sorted([*corners, int(misses.argmax())])
    ends = (GRID[corners] * total).tolist()
    rates = rate.decay[corners].tolist()
    pieces = [Phase("decay", end, lr) for end, lr in zip(ends[1:], rates[1:], strict=True)]
    return (Phase("warmup", ends[0], 1.0), *pieces)


def rate_of(plan: PlanView) -> LearningRate:
    """The learning rate of the plan's phases, or of those that its named schedule stands for.

    A rate above the peak raises the loss while it lasts, and counts as no more training than the
    peak would: no ladder shows that it helps.
    """
    phases = stated_phases(plan)
    if not phases:
        # A named schedule has the same shape at any length, which a plan may leave unsaid.
        phases = _named_phases(plan, total=1.0)
    else:
        plan = {**plan, "total_tokens": phases[-1].until}
    tokens = GRID * phases[-1].until
    first = phases[0]
    warmup = plan.get("warmup_tokens", math.nan)
    if first.kind == "warmup":
        warmup = first.horizon or first.until
    ramp = np.minimum(tokens / warmup, 1) if warmup > 0 else 1.0
    decay = credited = _rates(phases, tokens)
    if any(phase.lr > 1 for phase in phases):
        credited = _rates([replace(phase, lr=min(phase.lr, 1)) for phase in phases], tokens)
    return LearningRate(decay, credited * ramp, memory_of(plan))


def _rates(phases: Sequence[Phase], tokens: np.ndarray) -> np.ndarray:
    """The rate at sorted tokens. A first warm-up is held at its top: it enters the area alone."""
    rates = np.ones(len(tokens))
    for phase, (start, before) in zip(phases, _starts(phases), strict=False):
        own = slice(*np.searchsorted(tokens, [start, phase.until], side="right"))
        rates[own] = phase.rate(tokens[own], start, before)
    if phases[0].kind == "warmup":
        rates[tokens <= phases[0].until] = phases[0].lr
    return rates


def _starts(phases: Sequence[Phase]) -> list[tuple[float, float]]:
    """The tokens and the learning rate at the start of each phase, and at the end of the last."""
    starts = [(0.0, 1.0)]
    for phase in phases:
        starts.append((phase.until, phase.last_rate(*starts[-1])))
    return starts


def require_plausible_rate(phases: Iterable[Phase]) -> None:
    """Refuse to forecast a run that goes far above its own peak learning rate."""
    highest = max((phase.lr for phase in phases), default=0.0)
    if highest > MOST_PLANNED_RATE:
        raise InputError(
            f"The plan raises the learning rate to {highest:g} times its peak. The ladder cannot "
            f"say whether the run would survive that. Give an lr of at most {MOST_PLANNED_RATE:g}.",
            code="rate_above_peak",
        )


def cut(phases: Sequence[Phase], tokens: float) -> tuple[Phase, ...]:
    """The phases up to `tokens`. The one under way stops there, at the rate that it had reached."""
    if tokens <= 0:
        return ()
    for index, phase in enumerate(phases):
        if tokens == phase.until:
            return tuple(phases[: index + 1])
        if tokens < phase.until:
            horizon = None if phase.is_constant else phase.horizon or phase.until
            return (*phases[:index], replace(phase, until=tokens, horizon=horizon))
    return tuple(phases)


def stretched(phases: Iterable[Phase], factor: float) -> tuple[Phase, ...]:
    """The same phases at the same shares of a run that is `factor` times as long."""
    return tuple(
        replace(phase, until=phase.until * factor, horizon=phase.horizon and phase.horizon * factor)
        for phase in phases
    )


def with_phases(plan: PlanView, phases: Sequence[Phase], as_table: bool = True) -> Plan:
    """The plan with these phases and their length, at the same compute per token.

    A plan that will never be a row of a table need not have them written out as text.
    """
    total = phases[-1].until
    changed = {
        **plan,
        "phases": phases_text(phases) if as_table else tuple(phases),
        "total_tokens": total,
        "schedule": "",
        "final_lr_fraction": math.nan,
        "decay_fraction": math.nan,
    }
    if phases[0].kind == "warmup":
        changed["warmup_tokens"] = min(phases[0].until, total * (1 - ROUNDING))
    before = plan.get("total_tokens", math.nan)
    for name in ("total_flops", "epochs"):
        if before > 0 and name in plan:
            changed[name] = plan[name] * (total / before)
    return changed


def settled_phases(plan: PlanView) -> Plan:
    """The plan with the ends of its phases in tokens, which have to agree with its length."""
    phases = stated_phases(plan)
    if not phases:
        return dict(plan)
    total = plan.get("total_tokens", math.nan)
    *earlier, last = phases
    if abs(last.until / total - 1) > ROUNDING:
        raise _bad(
            f"The phases end at {format_count(last.until)} tokens, but total_tokens is "
            f"{format_count(total)}. Correct one, or leave out total_tokens or the last phase's "
            "end."
        )
    last_start = earlier[-1].until if earlier else 0.0
    if total > last_start:
        last = replace(last, until=total)
    return with_phases(plan, (*earlier, last))


def mix_changes(plan: PlanView) -> list[MixChange]:
    """The plan's changes of data mix in order, from its phases and from `phase_start_tokens`."""
    total = plan.get("total_tokens", math.nan)
    changes: list[MixChange] = []
    start = 0.0
    for phase in stated_phases(plan):
        current_mix = changes[-1].name if changes else ""
        if phase.mix and phase.mix != current_mix:
            changes.append(MixChange(phase.mix, start, total, phase.mix_effect))
        elif phase.mix_effect:
            changes[-1] = replace(changes[-1], effect=phase.mix_effect)
        start = phase.until

    start = plan.get("phase_start_tokens", math.nan)
    is_in_phases = any(abs(change.start - start) < ROUNDING * start for change in changes)
    if start < total and not is_in_phases:
        effect = parse_range(plan["mix_effect"]) if plan.get("mix_effect") else None
        changes.append(MixChange(UNNAMED_MIX, start, total, effect))
    changes.sort(key=lambda change: change.start)
    ended = [replace(change, end=later.start) for change, later in pairwise(changes)]
    return ended + changes[-1:]


def as_text(phases: object) -> str:
    """Phases given as text or as a list of tables, as text. Ends may be in steps or percent."""
    if isinstance(phases, str):
        return phases.strip()
    if isinstance(phases, list | tuple) and all(isinstance(entry, Mapping) for entry in phases):
        return "; ".join(_entry_text(entry) for entry in phases)
    raise _bad(
        "Give phases as text, or as a list with a table for each, such as "
        "{'kind': 'decay', 'lr': 0}."
    )


def _entry_text(entry: Mapping[str, object]) -> str:
    words = [shlex.quote(str(entry.get("kind", "")))]
    for key, value in entry.items():
        if key != "kind":
            text = "..".join(map(str, value)) if isinstance(value, list | tuple) else str(value)
            words.append(f"{key}={shlex.quote(text)}")
    return " ".join(words)


def phases_text(phases: Iterable[Phase]) -> str:
    """What `parse_phases` reads back, with every end in tokens."""
    entries = []
    for phase in phases:
        entry = {"kind": phase.kind, "until": _exact(phase.until), "lr": f"{phase.lr:.10g}"}
        if phase.shape != "linear":
            entry["shape"] = phase.shape
        if phase.horizon:
            entry["horizon"] = _exact(phase.horizon)
        if phase.mix:
            entry["mix"] = phase.mix
        if phase.mix_effect:
            entry["mix_effect"] = range_text(phase.mix_effect)
        entries.append(entry)
    return as_text(entries)


def _exact(tokens: float) -> str:
    short = format_count(tokens)
    return short if parse_number(short) == tokens else f"{tokens:.17g}"


def parse_phases(
    phases: object,
    batch_tokens: float = math.nan,
    total_tokens: float = math.nan,
    after: Sequence[Phase] = (),
) -> tuple[Phase, ...]:
    """Read phases that begin with the run, or where those in `after` end and at their rate.

    A last phase without an end runs to `total_tokens`, of which percentages are shares.
    Without `total_tokens`, the last phase's end takes its place.
    """
    entries = _entries(as_text(phases))
    if math.isnan(total_tokens):
        total_tokens = _Entry(*entries[-1], batch_tokens, total_tokens).stated_end()
    start, rate = _starts(after)[-1]
    parsed = []
    for number, (kind, settings) in enumerate(entries, start=1):
        entry = _Entry(kind, settings, batch_tokens, total_tokens)
        try:
            phase = entry.phase(start, rate, is_last=number == len(entries))
        except InputError as problem:
            raise _bad(f"Phase {number} ({kind}): {problem}") from None
        parsed.append(phase)
        rate = phase.last_rate(start, rate)
        start = phase.until
    return tuple(parsed)


def _entries(text: str) -> list[tuple[str, dict[str, str]]]:
    """Each phase's kind, and its settings as they were typed."""
    entries = []
    for number, (word, *pairs) in enumerate(_words_by_phase(text), start=1):
        kind = word.lower().replace("-", "").replace("_", "").replace("cooldown", "decay")
        if kind not in KINDS:
            raise _bad(
                f"Phase {number} is of the kind {word[:40]!r}. Use one of {', '.join(KINDS)}."
            )
        settings = {}
        for pair in pairs:
            key, _, value = pair.partition("=")
            if key not in KEYS or not value:
                raise _bad(
                    f"Phase {number} ({kind}) has {key[:40]!r}. Give key=value, with any of "
                    f"{', '.join(KEYS)}."
                )
            if key in settings:
                raise _bad(
                    f"Phase {number} ({kind}) gives a key twice. Put a semicolon between phases."
                )
            settings[key] = value
        entries.append((kind, settings))
    if not entries:
        raise _bad("The list of phases is empty. Give at least one, or leave it out.")
    return entries


def _words_by_phase(text: str) -> list[list[str]]:
    lexer = shlex.shlex(text, posix=True, punctuation_chars=";")
    lexer.whitespace_split = True
    lexer.commenters = ""
    try:
        words = list(lexer)
    except ValueError as problem:
        raise _bad(f"The phases {text[:60]!r} cannot be read: {str(problem).lower()}.") from None
    phases: list[list[str]] = [[]]
    for word in words:
        if set(word) == {";"}:
            phases.append([])
        else:
            phases[-1].append(word)
    return [phase for phase in phases if phase]


@dataclass(frozen=True)
class _Entry:
    """One phase as it was typed, with what turns its steps and percentages into tokens."""

    kind: str
    settings: Mapping[str, str]
    batch_tokens: float
    total_tokens: float

    def phase(self, start: float, before: float, is_last: bool) -> Phase:
        """The phase that begins at `start` tokens from the rate `before`."""
        settings = self.settings
        until = self._end(start, is_last)
        lr = self._rate(start, before)
        for key in ("shape", "horizon"):
            if key in settings and KINDS[self.kind] is None:
                raise _bad(f"its rate is constant, so it has no {key}. Use a decay or a rewarm.")
        shape = settings.get("shape", "linear").lower()
        if shape not in SHAPES:
            raise _bad(f"its shape is {shape[:40]!r}. Use one of {', '.join(SHAPES)}.")
        if shape == "exponential" and 0 in (lr, before):
            raise _bad(
                "an exponential cannot start or end at 0. Give a positive lr, or another shape."
            )
        horizon = self._tokens("horizon") if "horizon" in settings else None
        if horizon is not None and horizon < until:
            raise _bad(
                "its horizon, where it would have reached lr, lies before its end. Correct it or "
                "leave it out."
            )
        if "mix_effect" in settings and "mix" not in settings:
            raise _bad("it has a mix_effect but no mix. Name the mix that it turns to.")
        effect = parse_range(settings["mix_effect"]) if "mix_effect" in settings else None
        return Phase(self.kind, until, lr, shape, horizon, settings.get("mix", ""), effect)

    def stated_end(self) -> float:
        """Where the phase ends, if that depends on no other phase or length; otherwise NaN."""
        for key in self.settings.keys() & {"until", "until_step"}:
            with suppress(InputError):  # reading the phase in its turn says what is wrong
                return self._tokens(key)
        return math.nan

    def _end(self, start: float, is_last: bool) -> float:
        given = [key for key in ENDS if key in self.settings]
        if len(given) > 1:
            raise _bad(f"it has both {given[0]} and {given[1]}. Give one.")
        if not given and not is_last:
            raise _bad(
                "it has no end. Give until (tokens seen), tokens (its length), until_step or steps."
            )
        key = given[0] if given else "until"
        until = self._tokens(key)
        if key in ("tokens", "steps"):
            until += start
        if until <= start:
            raise _bad(
                f"it ends at {format_count(until)} tokens, which is not after its start at "
                f"{format_count(start)}."
            )
        return until

    def _tokens(self, key: str) -> float:
        text = self.settings.get(key, "100%")
        if text.endswith("%"):
            tokens = parse_number(text[:-1]) / 100 * self.total_tokens
        elif "step" in key:
            tokens = parse_number(text) * self.batch_tokens
        else:
            tokens = parse_number(text)
        if math.isnan(tokens):
            what = f"{key}={text}" if key in self.settings else "without an end, it"
            needed = "total_tokens" if text.endswith("%") else "batch_tokens"
            raise _bad(f"{what} needs the run's {needed}. Add that, or give the end in tokens.")
        return tokens

    def _rate(self, start: float, before: float) -> float:
        usual = KINDS[self.kind]
        if "lr" not in self.settings:
            return before if usual is None else usual
        lr = parse_number(self.settings["lr"])
        jumps = usual is None and not math.isclose(lr, before, rel_tol=1e-3)
        jumps_too_low = jumps and 0 < lr < LEAST_JUMP_TARGET
        starts_too_low = start == 0 and self.kind != "decay" and lr < LEAST_FIRST_RATE
        if jumps_too_low or starts_too_low or not 0 <= lr <= MOST_RATE:
            raise _bad(f"lr is {lr:g}. Give it as a share of the peak, so that 1 is the peak.")
        return lr


def _bad(message: str) -> InputError:
    return InputError(message, code="bad_phases")
