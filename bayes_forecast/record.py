"""What a saved fit holds as plain data, and how a model is made of it when a question needs one."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import cached_property
from typing import Any, Self, overload

import numpy as np
import xarray as xr

from bayes_forecast import model as todays_model
from bayes_forecast.errors import InputError
from bayes_forecast.inference.posterior import Posterior, SamplerHealth
from bayes_forecast.inference.screening import screened_model
from bayes_forecast.model.fitted_law import FittedLaw
from bayes_forecast.model.ladder_model import LadderModel
from bayes_forecast.model.training_data import select_training_data
from bayes_forecast.model.variants import Variant, validated, with_todays_defaults
from bayes_forecast.notes import Finding, Note
from bayes_forecast.runs.calendar import Calendar
from bayes_forecast.runs.runset import Ladder, RunSet
from bayes_forecast.threads import single_threaded

ISSUED_LEVELS = np.arange(1, 200) / 200  # fixed by the file format
FINGERPRINT_DRAWS = 4  # a judgement: a change of formula shows in any one draw
SAME_LOG_LOSS = 1e-8  # a judgement: far above the rounding between processors
SAME_TOKENS = 1e-9  # relative; a judgement of the same kind


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")


@dataclass(frozen=True, eq=False)
class Issued:
    """A forecast as it was first given. All of it is data, so no model is needed to give it again.

    Its `points` are the hero's checkpoints, followed by the end of each run.

    Attributes
    ----------
    hero : RunSet
    quantiles : ndarray, (levels, checkpoints)
        Of the measured loss, at `ISSUED_LEVELS`.
    final_quantiles : ndarray, (levels, runs)
        NaN where a file of format 1 or 2 had no checkpoint at the end of the run.
    assumptions, model_assumptions, warnings : tuple of Note
        What was assumed of the plan, what of the ladder, and where the hero is unlike the ladder.
    findings : tuple of Finding, or None
        None until they are saved, since the checks cost more than the forecast.
    other_quantiles : mapping of float to ndarray, (points,)
        Those that were asked for at levels outside `ISSUED_LEVELS`.
    curve, loss : ndarray, (draws, points), or None
        Joint draws without and with evaluation noise. Formats 1 and 2 had none.
    cooled : mapping of str to ndarray, (checkpoints,)
        The `cooled_` columns.
    """

    hero: RunSet
    quantiles: np.ndarray
    final_quantiles: np.ndarray
    assumptions: tuple[Note, ...]
    model_assumptions: tuple[Note, ...] = ()
    warnings: tuple[Note, ...] = ()
    findings: tuple[Finding, ...] | None = None
    other_quantiles: Mapping[float, np.ndarray] = field(default_factory=dict)
    curve: np.ndarray | None = None
    loss: np.ndarray | None = None
    cooled: Mapping[str, np.ndarray] = field(default_factory=dict)
    calendar: Calendar | None = None
    date: str = field(default_factory=now)

    def quantile(self, level: float) -> np.ndarray:
        """The stored quantile of the measured loss, as `(points,)`; NaN where none is stored."""
        row = level_row(level)
        if row is not None:
            return np.concatenate([self.quantiles[row], self.final_quantiles[row]])
        points = self.quantiles.shape[1] + self.final_quantiles.shape[1]
        return self.other_quantiles.get(level, np.full(points, np.nan))

    def quantiles_at(self, run: str, tokens: np.ndarray) -> np.ndarray:
        """One run's quantiles at these tokens, as `(levels, tokens)`, from stored numbers alone.

        They are exact at a checkpoint, linear in log tokens and log loss between two, and NaN
        outside the stored range.
        """
        index = self.hero.plans.index.get_loc(run)
        own = self.hero.run_index == index
        places = np.append(
            self.hero.checkpoints["tokens"][own], self.hero.plans["total_tokens"][run]
        )
        stored = np.column_stack([self.quantiles[:, own], self.final_quantiles[:, index]])
        known = np.isfinite(places) & np.isfinite(stored[0])
        places, first = np.unique(places[known], return_index=True)
        stored = stored[:, known][:, first]

        tokens = np.asarray(tokens, dtype=float)
        if not len(places):
            return np.full((len(ISSUED_LEVELS), len(tokens)), np.nan)
        position = np.interp(np.log(tokens), np.log(places), np.arange(len(places)))
        before = np.floor(position).astype(int)
        after = np.ceil(position).astype(int)
        between = stored[:, before] * (stored[:, after] / stored[:, before]) ** (position - before)
        too_early = tokens < places[0] * (1 - SAME_TOKENS)
        too_late = tokens > places[-1] * (1 + SAME_TOKENS)
        return np.where(too_early | too_late, np.nan, between)


def level_row(level: float) -> int | None:
    """The position of a level among `ISSUED_LEVELS`, if it is one of them."""
    rows = np.flatnonzero(np.abs(ISSUED_LEVELS - level) < 1e-12)
    return int(rows[0]) if len(rows) else None


@dataclass(frozen=True, eq=False)
class StoredComponent:
    """One variant's posterior as a file holds it.

    Attributes
    ----------
    variant : dict
        Its settings, under the keys of the release that fitted it.
    posterior : xarray.Dataset
    sample_stats : mapping of str to ndarray, (chains, draws)
    rows, spikes : ndarray
        The positions of the ladder's checkpoints that were fitted, and of those that were left out.
    log_loss : ndarray, (rows,)
    columns : tuple of str
        The user's own columns that its law reads.
    fingerprint : ndarray, (rows + hero checkpoints,)
        The law's log loss, by which a changed law is noticed. Empty for formats 1 and 2.
    """

    variant: Mapping[str, Any]
    posterior: xr.Dataset
    sample_stats: Mapping[str, np.ndarray]
    health: SamplerHealth
    handed_in: bool
    rows: np.ndarray
    spikes: np.ndarray
    log_loss: np.ndarray
    columns: tuple[str, ...]
    fingerprint: np.ndarray

    @classmethod
    def of(cls, component: Posterior, ladder: Ladder, hero: RunSet | None) -> Self:
        model = component.model
        return cls(
            variant=model.variant.model_dump(mode="json"),
            posterior=component.to_dataset(),
            sample_stats=component.sample_stats,
            health=component.health,
            handed_in=component.handed_in,
            rows=model.data.rows,
            spikes=model.data.spikes,
            log_loss=model.data.log_loss,
            columns=tuple(name for name in ladder.extra_columns if name in model.law.reads),
            fingerprint=_fingerprint(component, hero),
        )

    @property
    def name(self) -> str:
        return str(self.variant["name"])


def _fingerprint(component: Posterior, hero: RunSet | None) -> np.ndarray:
    """The law's mean log loss over a few draws, at the fitted rows and the hero's checkpoints."""
    model = component.model
    places = [model.data.points]
    if hero is not None:
        places.append(component.points(hero))
    draws = component.draws(FINGERPRINT_DRAWS)
    return np.concatenate([model.log_law(draws, points).mean(axis=0) for points in places])


@dataclass(frozen=True, eq=False)
class Record(Sequence[Posterior]):
    """The components of a fit that was loaded, which become posteriors when they are first used.

    Draws never meet a model other than their own. If the model's revision is not the file's, or a
    law of the user's has changed, the posteriors are those of a new fit of the stored ladder.
    """

    stored: tuple[StoredComponent, ...]
    law: FittedLaw
    revision: int
    ladder: Ladder
    hero: RunSet | None  # the one in the fingerprints
    seed: int

    def __len__(self) -> int:
        return len(self.stored)

    def __iter__(self) -> Iterator[Posterior]:
        return iter(self._posteriors)

    @overload
    def __getitem__(self, index: int) -> Posterior: ...
    @overload
    def __getitem__(self, index: slice) -> tuple[Posterior, ...]: ...
    def __getitem__(self, index: int | slice) -> Posterior | tuple[Posterior, ...]:
        return self._posteriors[index]

    @property
    def is_todays_revision(self) -> bool:
        return self.revision == todays_model.REVISION

    @property
    def needs_refit(self) -> bool:
        """Whether the stored draws are of another model. It raises for a law that is unknown."""
        return self._restored is None

    @cached_property
    def models(self) -> tuple[LadderModel, ...]:
        """Today's model of each component, without sampling it."""
        if self._restored is not None:
            return tuple(component.model for component in self._restored)
        with single_threaded():
            variants = [self._todays_variant(component) for component in self.stored]
            return tuple(screened_model(variant, self.ladder) for variant in variants)

    @cached_property
    def _posteriors(self) -> tuple[Posterior, ...]:
        if self._restored is not None:
            return self._restored
        if any(component.handed_in for component in self.stored):
            raise InputError(
                "This fit's draws were sampled outside bayes-forecast, from another version of the "
                "model, and their priors are not known here. It still gives its issued forecast. "
                "For anything else, sample fit.to_pymc() again and give the draws to from_pymc().",
                "cannot_refit",
            )
        from bayes_forecast.inference.sampling import sample_posterior  # slow to import

        return tuple(sample_posterior(model, seed=self.seed) for model in self.models)

    @cached_property
    def _restored(self) -> tuple[Posterior, ...] | None:
        """The stored posteriors, or None if today's model is not the one that they are of."""
        if not self.is_todays_revision:
            return None
        restored = []
        for stored in self.stored:
            with single_threaded():
                component = self._restore(stored)
                if component is None:
                    return None
                moved = _fingerprint(component, self.hero) - stored.fingerprint
            if not np.abs(moved).max() < SAME_LOG_LOSS:
                return None
            restored.append(component)
        return tuple(restored)

    def _restore(self, stored: StoredComponent) -> Posterior | None:
        variant = validated(stored.variant, "The saved fit's model", saved=True)
        model = LadderModel(variant, select_training_data(self.ladder, stored.spikes))
        if not np.array_equal(model.data.rows, stored.rows):
            # With the spikes gone, their neighbours can stand out. Find them as the fit did.
            model = screened_model(variant, self.ladder)
        names = (*model.law.parameters, *model.errors.parameters)
        has_draws = all(name in stored.posterior for name in names)
        if not (has_draws and np.array_equal(model.data.rows, stored.rows)):
            return None
        samples = {name: stored.posterior[name].values for name in names}
        return Posterior(model, samples, stored.sample_stats, stored.health, stored.handed_in)

    def _todays_variant(self, stored: StoredComponent) -> Variant:
        saved = validated(stored.variant, "The saved fit's model", saved=True)
        return with_todays_defaults(saved)
