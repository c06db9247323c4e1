"""A plan as a list of phases, each with its learning rate and perhaps another data mix.

A plan holds them as one line of text, so that tables, flags and saved fits all carry them alike.
"""

import math
import shlex
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np

from bayes_forecast.errors import InputError
from bayes_forecast.runs.columns import Plan, PlanView, parse_range, range_text
from bayes_forecast.runs.numbers import format_count, parse_number
from bayes_forecast.runs.schedules import (
    GRID,
    RECENT_MEMORY,
    LearningRate,
    named_rate,
    named_settings,
    warmup_share,
)

# The rate that each kind ends at unless it says otherwise; None holds the rate where it stands.
KINDS = {"warmup": 1.0, "stable": None, "decay": 0.0, "rewarm": 1.0, "extension": None}
SHAPES = ("linear", "cosine", "sqrt", "exponential")
ENDS = ("until", "tokens", "until_step", "steps")
KEYS = (*ENDS, "lr", "shape", "horizon", "mix", "mix_effect")
UNNAMED_MIX = "new mix"  # the mix that phase_start_tokens turns to
ROUNDING = 1e-3  # 18T for 18.005T
LAG_STEPS = 1000  # how long the loss takes to answer a drop in the rate: Tissue et al.'s decay of 0.999 a step
ASSUMED_BATCH = 4e6
SHORTEST_MEMORY = 0.002  # of the run: four points of the grid
LEAST_HELD = 0.005
KNOTS = 40  # straight pieces that stand for a logged rate


@dataclass(frozen=True)
class Phase:
    """One stretch of a run, from where the phase before it ends.

    A `stable` phase or an `extension` runs at `lr` throughout. The others go from the rate as it stands to `lr`,
    which they reach at `until`, or would have reached at `horizon` had they not been cut short.
    """

    kind: str
    until: float  # tokens seen at its end
    lr: float  # over the peak
    shape: str = "linear"
    horizon: float | None = None
    mix: str = ""  # the data mix that it turns to, if it changes
    mix_effect: tuple[float, float] | None = None

    def rate(self, tokens: np.ndarray, start: float, before: float) -> np.ndarray:
        """The learning rate at these tokens, if the phase starts at `start` from the rate `before`."""
        if KINDS[self.kind] is None:
            return np.full(np.shape(tokens), self.lr)
        done = np.clip((tokens - start) / ((self.horizon or self.until) - start), 0, 1)
        if self.shape == "exponential":
            return before ** (1 - done) * self.lr**done
        shapes = {"linear": done, "cosine": (1 - np.cos(np.pi * done)) / 2, "sqrt": np.sqrt(done)}
        return before + (self.lr - before) * shapes[self.shape]


@dataclass(frozen=True)
class MixChange:
    """A run trains on the mix `name` from `start` to `end` tokens. `effect` is the range that the user states."""

    name: str
    start: float
    end: float
    effect: tuple[float, float] | None = None


def as_text(phases: object) -> str:
    """Phases given as text, or as a list of tables, as text. Ends may still be in steps or percent."""
    if isinstance(phases, str):
        return phases.strip()
    if not isinstance(phases, list | tuple) or not all(
        isinstance(entry, Mapping) for entry in phases
    ):
        raise _bad(
            "Give phases as text, or as a list with a table for each, such as {'kind': 'decay', 'lr': 0}."
        )

    def word(key: str, value: object) -> str:
        text = "..".join(map(str, value)) if isinstance(value, list | tuple) else str(value)
        return f"{key}={shlex.quote(text)}"

    return "; ".join(
        " ".join(
            [
                shlex.quote(str(entry.get("kind", ""))),
                *(word(*item) for item in entry.items() if item[0] != "kind"),
            ]
        )
        for entry in phases
    )


def parse_phases(
    phases: object,
    batch_tokens: float = math.nan,
    start: float = 0.0,
    total_tokens: float = math.nan,
    after: Sequence[Phase] = (),
) -> tuple[Phase, ...]:
    """Read phases that begin at `start` tokens, or where those in `after` end, and from their learning rate.

    A last phase without an end runs to `total_tokens`, of which percentages are shares.
    """
    entries, parsed = _entries(as_text(phases)), []
    rate: float | None = None if start else 1.0
    if after:
        start, rate = after[-1].until, _starts(after)[-1][1]
    for number, (kind, entry) in enumerate(entries, start=1):
        try:
            if not entry.keys() & set(ENDS) and number < len(entries):
                raise _bad(
                    "it has no end. Give until (tokens seen), tokens (its length), until_step or steps."
                )
            phase = _phase(kind, entry, start, rate, batch_tokens, total_tokens)
        except InputError as problem:
            raise _bad(f"Phase {number} ({kind}): {problem}") from None
        parsed.append(phase)
        start, rate = (
            phase.until,
            float(phase.rate(np.array(phase.until), start, 1.0 if rate is None else rate)),
        )
    return tuple(parsed)


def phases_text(phases: Iterable[Phase]) -> str:
    """What `parse_phases` reads back, with every end in tokens."""
    entries = []
    for phase in phases:
        entry = {"kind": phase.kind, "until": _exact(phase.until), "lr": f"{phase.lr:.10g}"}
        optional = {
            "shape": phase.shape != "linear" and phase.shape,
            "horizon": phase.horizon and _exact(phase.horizon),
            "mix": phase.mix,
            "mix_effect": phase.mix_effect and range_text(phase.mix_effect),
        }
        entries.append(entry | {key: str(value) for key, value in optional.items() if value})
    return as_text(entries)


def stated_phases(plan: PlanView) -> tuple[Phase, ...]:
    """The phases in the plan's `phases`; none if it has a named schedule."""
    if not plan.get("phases"):
        return ()
    return parse_phases(
        plan["phases"], plan.get("batch_tokens", math.nan), 0.0, plan.get("total_tokens", math.nan)
    )


def phases_of(plan: PlanView, rate: LearningRate | None = None) -> tuple[Phase, ...]:
    """Any plan's learning rate as phases: its own, else straight pieces through a logged `rate`, else its schedule."""
    if stated := stated_phases(plan):
        return stated
    total = plan["total_tokens"]
    if rate is not None and not np.array_equal(rate.decay, named_rate(plan).decay):
        warm = max(GRID[np.argmax(rate.applied >= rate.decay * (1 - 1e-9))], GRID[1])
        knots = np.linspace(warm, 1, KNOTS + 1)[1:]
        pieces = (Phase("decay", float(knot * total), float(rate.at(knot))) for knot in knots)
        return (Phase("warmup", float(warm * total), 1.0), *pieces)
    schedule, final, decay = named_settings(plan)
    warmup = Phase("warmup", warmup_share(plan) * total, 1.0)
    if schedule == "constant":
        return (warmup, Phase("stable", total, 1.0))
    stable = [Phase("stable", (1 - decay) * total, 1.0)] * (
        schedule == "wsd" and (1 - decay) * total > warmup.until
    )
    return (
        warmup,
        *stable,
        Phase("decay", total, final, "cosine" if schedule == "cosine" else "linear"),
    )


def cut(phases: Sequence[Phase], tokens: float) -> tuple[Phase, ...]:
    """The phases up to `tokens`. The one under way stops there, at the rate that it had reached."""
    kept = [
        phase for phase, (start, _) in zip(phases, _starts(phases), strict=False) if start < tokens
    ]
    if kept and tokens < kept[-1].until:
        last = kept[-1]
        kept[-1] = replace(
            last,
            until=tokens,
            horizon=None if KINDS[last.kind] is None else last.horizon or last.until,
        )
    return tuple(kept)


def stretched(phases: Iterable[Phase], factor: float) -> tuple[Phase, ...]:
    """The same phases at the same shares of a run that is `factor` times as long."""
    return tuple(
        replace(p, until=p.until * factor, horizon=p.horizon and p.horizon * factor) for p in phases
    )


def with_phases(plan: PlanView, phases: Sequence[Phase]) -> Plan:
    """The plan with these phases in place of its schedule, and their length, at the same compute a token."""
    total, before = phases[-1].until, plan.get("total_tokens", math.nan)
    changed = {**plan, "phases": phases_text(phases), "total_tokens": total, "schedule": ""}
    changed |= dict.fromkeys(("final_lr_fraction", "decay_fraction"), math.nan)
    if phases[0].kind == "warmup":
        changed["warmup_tokens"] = min(phases[0].until, total * (1 - ROUNDING))
    for name in ("total_flops", "epochs"):
        if before > 0 and name in plan:
            changed[name] = plan[name] * (total / before)
    return changed


def settled_phases(plan: PlanView) -> Plan:
    """The plan with the ends of its phases in tokens, which have to agree with its length."""
    phases, total = stated_phases(plan), plan.get("total_tokens", math.nan)
    if not phases:
        return dict(plan)
    if abs(phases[-1].until / total - 1) > ROUNDING:
        raise _bad(
            f"The phases end at {format_count(phases[-1].until)} tokens, but total_tokens is {format_count(total)}. "
            "Correct one, or leave out total_tokens or the last phase's end."
        )
    last = replace(phases[-1], until=total) if total > _starts(phases)[-2][0] else phases[-1]
    return with_phases(plan, (*phases[:-1], last))


def rate_of(plan: PlanView) -> LearningRate:
    """The learning rate of the plan's phases, or else of its named schedule."""
    phases = stated_phases(plan)
    if not phases:
        return named_rate(plan)
    total = phases[-1].until
    tokens, decay = GRID * total, np.ones_like(GRID)
    for phase, (start, before) in zip(phases, _starts(phases), strict=False):
        decay = np.where(tokens > start, phase.rate(tokens, start, before), decay)
    first, warmup = phases[0], plan.get("warmup_tokens", math.nan)
    if first.kind == "warmup":  # as in a named schedule, it counts towards the area alone
        decay = np.where(tokens <= first.until, first.lr, decay)
        warmup = first.horizon or first.until
    ramp = np.minimum(tokens / warmup, 1) if warmup > 0 else 1.0
    batch = plan.get("batch_tokens", math.nan)
    memory = LAG_STEPS * (batch if batch > 0 else ASSUMED_BATCH) / total
    return LearningRate(decay, decay * ramp, float(np.clip(memory, SHORTEST_MEMORY, RECENT_MEMORY)))


def mix_changes(plan: PlanView) -> list[MixChange]:
    """The plan's changes of data mix in order, from its phases and from `phase_start_tokens`."""
    phases, total = stated_phases(plan), plan.get("total_tokens", math.nan)
    changes: list[MixChange] = []
    for phase, (start, _) in zip(phases, _starts(phases), strict=False):
        if phase.mix and not (changes and changes[-1].name == phase.mix):
            changes.append(MixChange(phase.mix, start, total, phase.mix_effect))
        elif phase.mix_effect:
            changes[-1] = replace(changes[-1], effect=phase.mix_effect)
    start = plan.get("phase_start_tokens", math.nan)
    if start < total and not any(abs(change.start / start - 1) < ROUNDING for change in changes):
        effect = parse_range(plan["mix_effect"]) if plan.get("mix_effect") else None
        changes.append(MixChange(UNNAMED_MIX, start, total, effect))
    changes.sort(key=lambda change: change.start)
    return [replace(change, end=later.start) for change, later in pairwise(changes)] + changes[-1:]


def _starts(phases: Sequence[Phase]) -> list[tuple[float, float]]:
    """The tokens and the learning rate at the start of each phase, and at the end of the last."""
    starts = [(0.0, 1.0)]
    for phase in phases:
        starts.append((phase.until, float(phase.rate(np.array(phase.until), *starts[-1]))))
    return starts


def _entries(text: str) -> list[tuple[str, dict[str, str]]]:
    words = shlex.shlex(text, posix=True, punctuation_chars=";")
    words.whitespace_split, words.commenters = True, ""
    lines: list[list[str]] = [[]]
    try:
        for word in words:
            if set(word) == {";"}:
                lines.append([])
            else:
                lines[-1].append(word)
    except ValueError as problem:
        raise _bad(f"The phases {text[:60]!r} cannot be read: {str(problem).lower()}.") from None
    entries = []
    for number, (kind, *settings) in enumerate(filter(None, lines), start=1):
        name = kind.lower().replace("-", "").replace("_", "").replace("cooldown", "decay")
        if name not in KINDS:
            raise _bad(
                f"Phase {number} is of the kind {kind[:40]!r}. Use one of {', '.join(KINDS)}."
            )
        entry = dict(setting.partition("=")[::2] for setting in settings)
        if wrong := [key for key, value in entry.items() if key not in KEYS or not value]:
            raise _bad(
                f"Phase {number} ({name}) has {wrong[0][:40]!r}. Give key=value, with any of {', '.join(KEYS)}."
            )
        if len(entry) < len(settings):
            raise _bad(
                f"Phase {number} ({name}) gives a key twice. Put a semicolon between phases."
            )
        entries.append((name, entry))
    if not entries:
        raise _bad("The list of phases is empty. Give at least one, or leave it out.")
    return entries


def _phase(
    kind: str, entry: dict[str, str], start: float, rate: float | None, batch: float, total: float
) -> Phase:
    def tokens(key: str) -> float:
        text = entry.get(key, "100%")
        if text.endswith("%"):
            value, needed = parse_number(text[:-1]) / 100 * total, "total_tokens"
        else:
            value, needed = parse_number(text) * (batch if "step" in key else 1), "batch_tokens"
        if math.isnan(value):
            what = f"{key}={text}" if key in entry else "without an end, it"
            raise _bad(f"{what} needs the run's {needed}. Add that, or give the end in tokens.")
        return value

    end, *others = [key for key in ENDS if key in entry] or ["until"]
    if others:
        raise _bad(f"it has both {end} and {others[0]}. Give one.")
    until = tokens(end) + (start if end in ("tokens", "steps") else 0)
    if until <= start:
        raise _bad(
            f"it ends at {format_count(until)} tokens, which is not after its start at {format_count(start)}."
        )
    usual = KINDS[kind]
    lr = parse_number(entry["lr"]) if "lr" in entry else rate if usual is None else usual
    if lr is None:
        raise _bad("give its lr, as a share of the peak.")
    # Nobody jumps to such a share, so it is the rate itself.
    is_absolute = (
        usual is None and 0 < lr < LEAST_HELD and not math.isclose(lr, rate or 0, rel_tol=1e-3)
    )
    if not 0 <= lr <= 10 or is_absolute or (not start and usual != 0 and lr < 0.05):
        raise _bad(f"lr is {lr:g}. Give it as a share of the peak, so that 1 is the peak.")
    if usual is None and (idle := entry.keys() & {"shape", "horizon"}):
        raise _bad(f"its rate is constant, so it has no {idle.pop()}. Use a decay or a rewarm.")
    shape, horizon = (
        entry.get("shape", "linear").lower(),
        tokens("horizon") if "horizon" in entry else None,
    )
    if shape not in SHAPES:
        raise _bad(f"its shape is {shape[:40]!r}. Use one of {', '.join(SHAPES)}.")
    if shape == "exponential" and not (lr and rate != 0):
        raise _bad("an exponential cannot start or end at 0. Give a positive lr, or another shape.")
    if horizon is not None and horizon < until:
        raise _bad(
            "its horizon, where it would have reached lr, lies before its end. Correct it or leave it out."
        )
    if "mix_effect" in entry and "mix" not in entry:
        raise _bad("it has a mix_effect but no mix. Name the mix that it turns to.")
    effect = parse_range(entry["mix_effect"]) if "mix_effect" in entry else None
    return Phase(kind, until, lr, shape, horizon, entry.get("mix", ""), effect)


def _exact(tokens: float) -> str:
    short = format_count(tokens)
    return short if parse_number(short) == tokens else f"{tokens:.17g}"


def _bad(message: str) -> InputError:
    return InputError(message, code="bad_phases")
