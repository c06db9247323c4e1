"""The rungs, groups of rungs and checkpoints that the rest of a ladder contradicts."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd

from bayes_forecast.checks.refits import Refit
from bayes_forecast.errors import option
from bayes_forecast.inference.laplace import Laplace, linearised_precision
from bayes_forecast.inference.posterior import Posterior
from bayes_forecast.notes import Finding, listed
from bayes_forecast.runs.runset import Ladder
from bayes_forecast.runs.sizing import size_and_length

OFF_TREND_SIGMAS, SMALLEST_OFFSET, MOST_OFF_TREND = 3.5, 0.02, 20
FEWEST_OTHERS = 2  # fewer runs than this have no trend to be off
PRIOR_ROWS = 4  # the fitted scatter counts as this many rows, so that a few smooth rungs cannot shrink it to nothing
# An off-trend rung is a problem, and not just a note, where it can steer the fit or is on another scale.
FEW_RUNGS, LARGE_SHARE, WILD_SIGMAS = 8, 1 / 3, 8.0
OTHER_SCALE = 1.3  # no tuning moves a loss by this factor
SMALLEST_GAIN = 0.005  # in log loss, for ten times the compute; language models gain about 0.1
GROUP_SIGMAS, SMALLEST_GAP, MOST_NUMERIC_GROUPS = 4.0, 0.01, 3


@dataclass(frozen=True, eq=False)
class Rungs:
    """A ladder against its fit, with the law linearised around the posterior's mean and integrated out."""

    ladder: Ladder
    member: Posterior

    @cached_property
    def _linear(self) -> tuple[np.ndarray, np.ndarray]:
        model, draws = self.member.model, dict(self.member.draws())
        own = model.errors.names.own
        if (
            len(self.ladder.plans) <= FEW_RUNGS
        ):  # too few to outvote a wild one, which would pass for their scatter
            draws[own] = np.minimum(draws[own], model.prior.ends(own)[1])
        z = model.prior.standardised(draws).mean(axis=0)
        return linearised_precision(model, Laplace(z, np.eye(len(z))))

    @cached_property
    def _owner(self) -> np.ndarray:
        return self.ladder.run_index[self.member.model.data.rows]

    @cached_property
    def _failed(self) -> pd.Series:
        """Whether a rung ends so far above smaller ones that the fit gives it little weight, and so no `sigmas`."""
        model, last = self.member.model, np.r_[np.diff(self._owner) != 0, True]
        setbacks = model.errors.outlier_excess
        return pd.Series(setbacks[last] > 0, self.ladder.plans.index[self._owner[last]])

    @cached_property
    def offsets(self) -> pd.DataFrame:
        """Where each rung ends against what the others predict: `residual` in percent, `sigmas` and `off_trend`.

        One bad rung makes its neighbours look bad too, so the worst is set aside before the rest are judged again.
        """
        residuals, precision = self._linear
        runs = np.split(np.arange(len(self._owner)), np.flatnonzero(np.diff(self._owner)) + 1)
        offset, sigmas, off_trend = (
            np.zeros(len(runs)),
            np.zeros(len(runs)),
            np.zeros(len(runs), dtype=bool),
        )
        while True:
            left = np.flatnonzero(~off_trend)
            offset[left], sigmas[left] = _left_out(residuals, precision, [runs[i] for i in left])
            suspicion = np.abs(sigmas) * (np.abs(offset) > SMALLEST_OFFSET) * ~off_trend
            if (
                suspicion.max() < OFF_TREND_SIGMAS
                or len(left) <= FEWEST_OTHERS
                or off_trend.sum() == MOST_OFF_TREND
            ):
                break
            off_trend[suspicion.argmax()] = True
            rows = runs[suspicion.argmax()]
            precision = precision - precision[:, rows] @ np.linalg.solve(
                precision[np.ix_(rows, rows)], precision[rows]
            )
        off_trend |= self._failed.to_numpy() & (offset > SMALLEST_OFFSET)
        columns = {"residual": 100 * np.expm1(offset), "sigmas": sigmas, "off_trend": off_trend}
        return pd.DataFrame({"run": self._failed.index, **columns})

    @cached_property
    def _off_trend(self) -> pd.DataFrame:
        """Worst first, with whether each `steers` the fit."""
        off, flops = self.offsets[self.offsets["off_trend"]].set_index("run"), self.ladder.flops
        steers = (flops[off.index] >= LARGE_SHARE * flops.max()) | (
            off["sigmas"].abs() > WILD_SIGMAS
        )
        size = np.abs(np.log1p(off["residual"] / 100))
        off = off.assign(steers=steers | (len(flops) <= FEW_RUNGS) | (size > np.log(OTHER_SCALE)))
        off = off.loc[size.sort_values(ascending=False).index]
        return off.assign(
            steers=off["steers"] & (off["steers"].cumsum() <= len(flops) - FEWEST_OTHERS)
        )

    @cached_property
    def without_steering(self) -> Refit:
        steering = self._off_trend.index[self._off_trend["steers"]]
        return Refit.without(self.ladder, self.member, list(steering))

    def findings(self) -> list[Finding]:
        if len(self.offsets) <= FEWEST_OTHERS:
            text = "Two rungs cannot be checked against each other."
            return [Finding("rungs", "note", text, "Add a third.", code="too_few_rungs")]
        off, found = self._off_trend, []
        if runs := list(off.index[off["steers"]]):
            # A gross rung bends the fit that it is measured against, so it is measured again by one without it.
            ends = (
                self.without_steering.measured(self.ladder, self.member, runs).groupby("run").last()
            )
            factors = (ends["loss"] / ends["median"]).fillna(1 + off["residual"] / 100)
            found.append(self._off_trend_finding(factors, ends["median"], steers=True))
        if not off["steers"].all():
            found.append(
                self._off_trend_finding(
                    1 + off["residual"][~off["steers"]] / 100, pd.Series(), steers=False
                )
            )
        return found or [
            Finding("rungs", "ok", "No rung is off the trend of the others.", code="on_trend")
        ]

    def _off_trend_finding(
        self, factors: pd.Series, expected: pd.Series, *, steers: bool
    ) -> Finding:
        factors = factors.sort_values(key=lambda factor: np.abs(np.log(factor)), ascending=False)
        run, factor = str(factors.index[0]), float(factors.iloc[0])
        text = f"{run} is off trend: it ends {_factor_text(factor)} what the other rungs predict. "
        cause, because = self._cause(run, factor, expected.get(run, np.nan))
        text += (
            because
            + " It is worse than smaller rungs, so the fit gives it little weight."
            * bool(self._failed[run])
        )
        if others := [f"{name} ({each - 1:+.1%})" for name, each in factors.iloc[1:].items()]:
            text += f" Also off trend: {listed(others)}."
        if (self._off_trend["sigmas"].abs() >= OFF_TREND_SIGMAS).sum() >= MOST_OFF_TREND:
            text += f" The search stops at {MOST_OFF_TREND} rungs, so there may be more."
        values = {"rung": run, "factor": factor, "cause": cause}
        level, remedy = "problem" if steers else "note", f"Correct it, or {_drop(factors.index)}."
        return Finding("rungs", level, text, remedy, code="off_trend", values=values)  # type: ignore[arg-type]

    def _cause(self, run: str, factor: float, expected: float) -> tuple[str, str]:
        """One that fits the offset's size."""
        doublings, plans = abs(np.log2(factor)), self.ladder.plans
        if doublings > np.log2(OTHER_SCALE):
            if abs(np.log(factor * expected) / expected - 1) < 0.05:
                how = "a perplexity"
            elif abs(doublings - np.log2(1 / np.log(2))) < 0.05:
                how = "bits in place of nats, or the reverse"
            elif doublings > 0.5 and abs(doublings - round(doublings)) < 0.1:
                how = f"a sum or a mean over {2 ** round(doublings)} devices or accumulation steps"
            else:
                how = "another tokenizer, unit or evaluation set" + (
                    "; or the run never learnt" if factor > 1 else ""
                )
            return "other_scale", f"That looks like a loss on another scale: {how}."
        ratios = (plans["total_tokens"] / plans["params"]).dropna()
        others = ratios.drop(run, errors="ignore")
        if (
            run in ratios
            and others.max() < 1.3 * others.min()
            and abs(np.log(ratios[run] / others.median())) > 0.5
        ):
            text = f"It alone has {ratios[run] / others.median():.2g} times their tokens a parameter: check its counts."
            return "counts", text
        if factor < 1:
            return "counts", "Its size, data or evaluation may be counted otherwise than theirs."
        sizes = size_and_length(self.ladder, self.member.model.data.scaling.sizing)[0]
        if sizes[plans.index.get_loc(run)] <= 1.01 * sizes.min():
            return "too_small", "No rung is smaller, so it may be too small for the law to hold."
        return "training", "It may have diverged, or be badly tuned or too short."

    def group_findings(self, columns: Iterable[str]) -> list[Finding]:
        """For each of these columns that splits the rungs, whether a group's losses stand apart."""
        found = []
        for name in columns:
            values = self.ladder.plans[name]
            codes, labels = pd.factorize(values, use_na_sentinel=False)
            numeric = values.dtype == float
            if (
                not 1
                < len(labels)
                < min(len(values), MOST_NUMERIC_GROUPS + 1 if numeric else np.inf)
            ):
                continue
            groups = (codes[self._owner][:, None] == np.arange(len(labels))).astype(float)
            gaps, sigmas = _contrasts(*self._linear, groups)
            worst, words = (
                np.abs(sigmas).argmax(),
                [f"{each:g}" if numeric else each or "blank" for each in labels],
            )
            text = f"The column {name!r} splits the rungs into {len(labels)} groups ({listed(words)}), which are "
            text += "fitted as one ladder"
            remedy = f"If they are different recipes or data, keep the hero's group alone: {option('exclude')} the rest."
            about = {
                "column": name,
                "group": words[worst],
                "gap_percent": 100 * float(np.expm1(gaps[worst])),
            }
            if abs(sigmas[worst]) > GROUP_SIGMAS and abs(gaps[worst]) > SMALLEST_GAP:
                text += f", yet {words[worst]} ends {_factor_text(np.exp(gaps[worst]))} the trend of the rest."
                found.append(
                    Finding("rungs", "problem", text, remedy, code="splits_rungs", values=about)
                )
            elif not numeric:
                found.append(
                    Finding("rungs", "note", f"{text}.", remedy, code="splits_rungs", values=about)
                )
        return found


def trend_findings(member: Posterior) -> list[Finding]:
    """Whether the rungs gain from scale at all. The priors insist that they do, so this goes by the losses alone."""
    data = member.model.data
    last = np.r_[data.points.run[1:] != data.points.run[:-1], True]
    decades, log_loss = (
        (data.points.log_size + data.points.log_tokens)[last] / np.log(10),
        data.log_loss[last],
    )
    first, second = np.nonzero(decades - decades[:, None] > max(np.ptp(decades) / 3, np.log10(2)))
    if not len(first):
        return []
    # The Theil-Sen slope, which one wild rung does not tip.
    slope = float(
        np.median((log_loss[second] - log_loss[first]) / (decades[second] - decades[first]))
    )
    if slope < -SMALLEST_GAIN:
        return []
    values = {"percent_per_tenfold": 100 * float(np.expm1(slope))}
    remedy = (
        "Check that the metric is a loss, and that each run has its own losses, size and tokens."
    )
    if slope > SMALLEST_GAIN:
        text = f"The loss rises with scale, by {np.expm1(slope):.1%} for ten times the compute. The law can only "
        text += "fall, so this forecast comes from the priors and not from the ladder."
        return [Finding("rungs", "problem", text, remedy, code="loss_rises", values=values)]
    text = "No rung gains from scale: the larger ones end no lower than the smaller. Any gain in this forecast "
    text += "comes from the priors and not from the ladder."
    return [Finding("rungs", "problem", text, remedy, code="loss_flat", values=values)]


def spike_findings(ladder: Ladder, spikes: np.ndarray) -> list[Finding]:
    """Of the checkpoints that the fit left out, the runs that rose most first."""
    if not len(spikes):
        return []
    owner, progress, loss = (
        np.r_[ladder.run_index, -1],
        ladder.progress,
        ladder.checkpoints["loss"].to_numpy(),
    )
    stretches = np.split(
        spikes, np.flatnonzero((np.diff(spikes) > 1) | (np.diff(owner[spikes]) != 0)) + 1
    )
    kinds: dict[str, dict[str, str]] = {"diverged": {}, "last": {}, "passed": {}}
    for rows in sorted(stretches, key=lambda rows: -loss[rows].max() / loss[rows[0] - 1]):
        kind = (
            "passed"
            if owner[rows[-1] + 1] == owner[rows[0]]
            else "diverged"
            if len(rows) > 1
            else "last"
        )
        run = ladder.plans.index[owner[rows[0]]]
        kinds[kind][f"{run} at {progress[rows[0]]:.0%}"] = run
    found, flops = [], ladder.flops
    for kind, places in kinds.items():
        runs = list(dict.fromkeys(places.values()))
        if not runs:
            continue
        steers = kind != "passed" and (
            len(flops) <= FEW_RUNGS or flops[runs].max() >= LARGE_SHARE * flops.max()
        )
        code, text, remedy = {
            "diverged": (
                "diverged",
                f"Diverged, leaving its course for good: {listed(places)}. Only the checkpoints before that are used.",
                f"If the trouble began earlier, {_drop(runs)}.",
            ),
            "last": (
                "spike_at_end",
                f"A spike on the last checkpoint of {listed(runs)} is left out; nothing shows a recovery.",
                f"Evaluate it again and correct the row, or {_drop(runs)}.",
            ),
            "passed": (
                "spike_passed",
                f"Spikes that passed are left out of the fit: {listed(places)}.",
                "Nothing needs doing unless the hero may be as unstable.",
            ),
        }[kind]
        found.append(
            Finding(
                "spikes",
                "problem" if steers else "note",
                text,
                remedy,
                code=code,
                values={"rung": runs[0]},
            )
        )
    return found


def _left_out(residuals: np.ndarray, precision: np.ndarray, runs: list[np.ndarray]) -> np.ndarray:
    """Each run's last residual given the other runs alone, and that over its standard deviation."""
    pull, lengths = precision @ residuals, np.array(list(map(len, runs)))
    found = np.empty((2, len(runs)))
    for length in np.unique(lengths):
        rows = np.array([each for each in runs if len(each) == length])
        covariance = np.linalg.inv(precision[rows[:, :, None], rows[:, None]])
        miss = np.einsum("rij,rj->ri", covariance, pull[rows])
        scatter = _scatter(
            residuals @ pull - (miss * pull[rows]).sum(axis=1), lengths.sum() - length
        )
        found[:, lengths == length] = (
            miss[:, -1],
            miss[:, -1] / np.sqrt(covariance[:, -1, -1] * scatter),
        )
    return found


def _contrasts(
    residuals: np.ndarray, precision: np.ndarray, groups: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Each column's effect by generalised least squares, and that over its standard error."""
    pull = precision @ residuals
    information = (groups * (precision @ groups)).sum(axis=0)
    gaps = pull @ groups / information
    return gaps, gaps * np.sqrt(
        information / _scatter(residuals @ pull - gaps**2 * information, len(pull) - 1)
    )


def _scatter(misfit: np.ndarray, rows: int) -> np.ndarray:
    """A wild run inflates the fitted scatter and would hide behind it, so the misfit of the others sets the scale."""
    return (np.maximum(misfit, 0) + PRIOR_ROWS) / (rows + PRIOR_ROWS)


def _factor_text(factor: float) -> str:
    if abs(np.log(factor)) > np.log(OTHER_SCALE):
        return f"at {factor:.3g} times"
    return f"{abs(factor - 1):.1%} {'above' if factor > 1 else 'below'}"


def _drop(runs: Iterable[str]) -> str:
    return f"leave it out with {option('exclude', list(runs))}"
