"""The forecast of tracked runs, conditioned on their readings and carried on with their terms."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from bayes_forecast.fitting import Fit
from bayes_forecast.inference.posterior import Posterior
from bayes_forecast.prediction.curves import (
    DRAWS,
    PERSISTENCE,
    Component,
    Curves,
    Hero,
    interpolated,
    predict,
    stream,
    weigh,
)
from bayes_forecast.prediction.refit import sampled_with_readings
from bayes_forecast.tracking.examination import Examined, Term

PLACES_AHEAD = 25  # from now to the end, wherever the checkpoints are


@dataclass(frozen=True, eq=False)
class Updated:
    """One run's draws, given the readings of all runs.

    Attributes
    ----------
    components : list of Component
        The fit's variants as the readings have weighed them.
    before_refit : Updated, optional
        The quick update, whose history stands for that of draws that have seen the whole log.
    lasting_until : float
        Shifts, drifts and changes in training from these tokens on are not carried on.
    measured_until : float
        Changes of measurement after these tokens are left out.
    """

    run: Examined
    curves: Curves
    components: Sequence[Component]
    before_refit: "Updated | None" = None
    lasting_until: float = np.inf
    measured_until: float = np.inf

    @property
    def knots(self) -> np.ndarray:
        """The tokens at which the curve is drawn. It is interpolated between them."""
        return self.curves.knots * self.run.plan.total

    @cached_property
    def sizes(self) -> np.ndarray:
        """The size of each of the run's terms in log loss, as `(draws, terms)`."""
        return self.curves.sizes * [term.prior_size for term in self.run.terms]

    @property
    def noise(self) -> np.ndarray:
        """The standard deviation of one evaluation at the latest reading, as `(draws,)`."""
        latest = self.run.tokens.max(initial=self.knots[0])
        return self._noise_size(np.array([latest]))[:, 0]

    def latent(self, tokens: np.ndarray, *, offsets: bool = True) -> np.ndarray:
        """The curve before the model's link, as `(draws, points)`."""
        latent = self.curves.latent_at(tokens / self.run.plan.total)
        for index, term in enumerate(self.run.terms):
            is_measured = offsets and term.tokens <= self.measured_until
            if not self._is_undone(term) and (is_measured or term.kind != "measurement"):
                latent += self.sizes[:, [index]] * self.run.effect(term, tokens, self._persistence)
        return latent

    def curve(self, tokens: np.ndarray, *, offsets: bool = True) -> np.ndarray:
        """The log loss without evaluation noise, as `(draws, points)`."""
        return self.curves.link.log_loss(self.latent(tokens, offsets=offsets))

    def draws(self, tokens: np.ndarray, *, offsets: bool = True) -> tuple[np.ndarray, np.ndarray]:
        """The curve and the measured loss, each `(draws, points)` and in the unit of the loss.

        Without `offsets`, declared changes of measurement are left out.
        """
        latent = self.latent(tokens, offsets=offsets)
        return self.curves.loss(latent), self.curves.loss(latent + self.noise_at(tokens))

    def noise_at(self, tokens: np.ndarray) -> np.ndarray:
        """Draws of the evaluation noise, as `(draws, points)`."""
        return self._noise_size(tokens) * self.curves.noise_scores(tokens / self.run.plan.total)

    @cached_property
    def history(self) -> np.ndarray:
        """The measured final loss after each reading, without offsets: `(draws, readings)`."""
        run = self.run
        end = np.array([run.plan.total])
        latent = self.curves.history.path(0) + self.noise_at(end)
        for index, term in enumerate(run.terms):
            if term.kind == "measurement":
                continue
            effect = term.prior_size * run.effect(term, end, self._persistence)
            was_known = run.tokens >= self._known_from(term)
            latent += np.where(was_known, effect * self.curves.history.path(1 + index), 0)
        history = self.curves.loss(latent)
        if self.before_refit:
            history[:, :-1] = self.before_refit.history[:, :-1]
        return history

    def _is_undone(self, term: Term) -> bool:
        """A rollback reverts the changes in training since, but not those that are planned."""
        is_past = term.tokens <= self.run.live.reached
        is_revertible = not term.declared or (term.kind == "training" and is_past)
        is_rolled_back = self.lasting_until < self.run.live.reached
        return is_rolled_back and is_revertible and term.tokens >= self.lasting_until

    def _known_from(self, term: Term) -> float:
        """The tokens from which an earlier look would have allowed for a term."""
        if term.declared:
            return 0.0 if term.kind == "training" else term.tokens
        noticed = self.run.episodes[term.source].noticed
        return self.run.tokens[self.run.tokens <= self.run.live.evaluations["tokens"][noticed]][-1]

    @cached_property
    def _persistence(self) -> np.ndarray:
        rng = stream(self.curves.seed, PERSISTENCE, self.curves.number)
        return rng.random((len(self.curves.latent), 1))

    def _noise_size(self, tokens: np.ndarray) -> np.ndarray:
        """Groups show the noise of their means, and their scatter shows the rest."""
        readings = self.run.readings
        noise = interpolated(self.curves.noise, self.curves.knots, tokens / self.run.plan.total)
        if readings.group_size == 1:
            return noise
        return np.hypot(noise / np.sqrt(readings.group_size), readings.noise_within)


def update(fit: Fit, runs: Sequence[Examined], count: int = DRAWS) -> list[Updated]:
    """Condition the fit's forecast on these runs' readings. Without any, it is the forecast."""
    heroes = _heroes(runs)
    components = weigh(fit, heroes)
    pairs = zip(runs, predict(components, heroes, fit.seed, count), strict=True)
    return [Updated(run, curves, components) for run, curves in pairs]


def refitted(fit: Fit, quick: Sequence[Updated]) -> tuple[list[Updated], list[Posterior]]:
    """The same update, with the law's parameters sampled again; and their new posteriors."""
    heroes = _heroes([updated.run for updated in quick])
    components = sampled_with_readings(quick[0].components, heroes, fit.seed)
    updates = []
    for updated, curves in zip(quick, predict(components, heroes, fit.seed), strict=True):
        updates.append(replace(updated, curves=curves, components=components, before_refit=updated))
    return updates, [component.posterior for component in components]


def _heroes(runs: Sequence[Examined]) -> list[Hero]:
    heroes = []
    for run in runs:
        total = run.plan.total
        checkpoints = run.live.checkpoints["tokens"].to_numpy() / total
        ahead = run.live.way_ahead(PLACES_AHEAD) / total
        heroes.append(Hero(run.plan, run.readings_on(run.plan), checkpoints, ahead))
    return heroes
