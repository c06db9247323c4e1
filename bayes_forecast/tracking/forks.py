"""Where tracked runs would end under other plans. Each is the update, on that whole plan."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from bayes_forecast.fitting import Fit
from bayes_forecast.intervals import quantiles
from bayes_forecast.prediction.cooldown import COOLED_LEVELS, can_cool, cooled_quantiles
from bayes_forecast.prediction.curves import (
    DRAWS,
    Curves,
    Hero,
    PriorDraws,
    interpolated,
    predict,
    weigh,
)
from bayes_forecast.prediction.run_plan import RunPlan
from bayes_forecast.tracking.examination import Examined
from bayes_forecast.tracking.update import Updated

# Judgements on the work for a column of cooldowns. Besides the one from now, they are conditioned
# at these shares of the readings and of the way ahead, on fewer readings and with fewer draws.
PAST_ANCHORS = np.array([0.1, 0.55])
FUTURE_ANCHORS = np.array([0.1, 0.4, 1.0])
ANCHOR_READINGS = 24
ANCHOR_DRAWS = 2000


@dataclass(frozen=True)
class Fork:
    """A run that follows `plan` from its checkpoint at `tokens`.

    Shifts and drifts that were found after that checkpoint are undone. With the run's own plan,
    that is a rollback.
    """

    plan: RunPlan
    tokens: float = np.inf


def fork_ends(
    fit: Fit, updates: Sequence[Updated], name: str, forks: Sequence[Fork]
) -> tuple[np.ndarray, np.ndarray]:
    """Paired draws of the final loss of the run `name`, each as `(draws, forks)`.

    The first is as it will be measured. The second leaves out the changes of measurement that are
    still to come, which only some forks reach and which make none of them better.

    The forks are drawn jointly as one run, so they share its errors as far as the model holds
    their plans to be alike. Then each is conditioned on the readings along its own plan.
    """
    number = [updated.run.plan.name for updated in updates].index(name)
    own = updates[number]
    heroes = [_hero(updated.run, Fork(updated.run.plan)) for updated in updates]
    heroes[number : number + 1] = [_hero(own.run, fork) for fork in forks]
    prior = PriorDraws.of(own.components, heroes, fit.seed, len(own.curves.latent))
    ends = []
    comparable = []
    for index, fork in enumerate(forks):
        chosen = [*range(number), number + index, *range(number + len(forks), len(heroes))]
        curves = prior.given_readings(chosen)[number]
        ends.append(curves.loss(_latent_end(own, fork, curves)))
        comparable.append(curves.loss(_latent_end(own, fork, curves, own.run.live.reached)))
    return np.column_stack(ends), np.column_stack(comparable)


def cooled_columns(
    fit: Fit, updates: Sequence[Updated], tokens_by_run: Sequence[np.ndarray]
) -> list[dict[str, np.ndarray]]:
    """For each run, the `cooled_` columns at its tokens; none for a law without the rate.

    A cooldown from now is exactly that change of plan. For the others, the forecast's column is
    moved and narrowed as the readings do at a few anchors.
    """
    if not can_cool(fit):
        return [{} for _ in updates]
    is_forecast = not any(len(updated.run.used) or updated.run.terms for updated in updates)
    if not is_forecast:
        anchors = np.transpose([_anchors(updated.run) for updated in updates])
        at_anchors = [_cooled(fit, updates, anchors[0], is_exact=True)]
        at_anchors += [_cooled(fit, updates, tokens, is_exact=False) for tokens in anchors[1:]]

    columns = []
    for number, (updated, tokens) in enumerate(zip(updates, tokens_by_run, strict=True)):
        plan = updated.run.plan
        if is_forecast:
            latent = cooled_quantiles(fit, plan, tokens / plan.total, len(updates))
        else:
            own, first = np.unique(anchors[:, number], return_index=True)
            known = np.column_stack([at_anchors[index][number] for index in first])
            everywhere = np.r_[own, tokens]
            before = cooled_quantiles(fit, plan, everywhere / plan.total, len(updates))
            before += _moved(updated, everywhere)
            latent = _through(known, before, everywhere)
        columns.append(dict(zip(COOLED_LEVELS, updated.curves.loss(latent), strict=True)))
    return columns


def cooled_now(fit: Fit, updates: Sequence[Updated]) -> dict[str, dict[str, float]]:
    """By run, the `cooled_` columns at its latest evaluation; none for a law without the rate."""
    columns: dict[str, dict[str, float]] = {updated.run.plan.name: {} for updated in updates}
    if can_cool(fit):
        now = np.array([_anchors(updated.run)[0] for updated in updates])
        for updated, latent in zip(updates, _cooled(fit, updates, now, is_exact=True), strict=True):
            loss = updated.curves.loss(latent).tolist()
            columns[updated.run.plan.name] = dict(zip(COOLED_LEVELS, loss, strict=True))
    return columns


def _anchors(run: Examined) -> np.ndarray:
    """Tokens: now, then in the past, and then ahead."""
    total = run.plan.total
    now = run.live.way_ahead(2)[0]
    past = np.quantile(run.tokens if len(run.used) else now, PAST_ANCHORS, method="higher")
    return np.r_[now, past, now + (total - now) * FUTURE_ANCHORS]


def _cooled(
    fit: Fit, updates: Sequence[Updated], tokens: np.ndarray, is_exact: bool
) -> list[np.ndarray]:
    """Each run's latent `COOLED_LEVELS`, if all were cooled down from their `tokens`."""
    forks = []
    heroes = []
    for updated, start in zip(updates, tokens.tolist(), strict=True):
        forks.append(Fork(updated.run.plan.cooled_from(start), start))
        heroes.append(_hero(updated.run, forks[-1], None if is_exact else ANCHOR_READINGS))
    components = updates[0].components
    if is_exact and not components[0].has_seen_readings:
        components = weigh(fit, heroes)
    drawn = predict(components, heroes, fit.seed, DRAWS if is_exact else ANCHOR_DRAWS)
    levels = list(COOLED_LEVELS.values())
    ends = map(_latent_end, updates, forks, drawn)
    return [quantiles(end, levels) for end in ends]


def _moved(updated: Updated, tokens: np.ndarray) -> np.ndarray:
    """How far the readings have moved the run's own curve, as `(points,)`."""
    moved = updated.latent(updated.knots).mean(axis=0) - updated.curves.expected
    return interpolated(moved[None], updated.knots, tokens)[0]


def _through(known: np.ndarray, before: np.ndarray, tokens: np.ndarray) -> np.ndarray:
    """Shift and scale quantiles so that they pass through the `known` ones.

    `known` is `(levels, anchors)` with the median first, and `before` is `(levels, anchors +
    points)` at `tokens`. Returns `(levels, points)`.
    """
    count = known.shape[1]
    anchors, tokens = np.split(tokens, [count])
    at_anchors, before = np.hsplit(before, [count])
    median = before[0] + np.interp(tokens, anchors, known[0] - at_anchors[0])
    narrowing = (known[1:] - known[0]) / (at_anchors[1:] - at_anchors[0])
    narrowing = np.array([np.interp(tokens, anchors, level) for level in narrowing])
    return np.vstack([median, median + narrowing * (before[1:] - before[0])])


def _hero(run: Examined, fork: Fork, most: int | None = None) -> Hero:
    """The fork with the readings that lie on its plan, or at `most` so many, mostly recent."""
    on_plan = int(np.count_nonzero(run.tokens <= fork.tokens))
    if fork.plan is run.plan:
        on_plan = len(run.tokens)
    chosen = np.arange(on_plan)
    if most and on_plan > most:
        back = np.rint(np.linspace(0, 1, most) ** 2 * (on_plan - 1)).astype(int)
        chosen = np.unique(on_plan - 1 - back)
    return Hero(fork.plan, run.readings_on(fork.plan, chosen))


def _latent_end(
    updated: Updated, fork: Fork, curves: Curves, measured_until: float = np.inf
) -> np.ndarray:
    """The fork's measured end before the link, as `(draws,)`."""
    run = replace(updated.run, live=replace(updated.run.live, plan=fork.plan))
    forked = Updated(
        run, curves, updated.components, lasting_until=fork.tokens, measured_until=measured_until
    )
    end = np.array([fork.plan.total])
    return (forked.latent(end) + forked.noise_at(end))[:, 0]
