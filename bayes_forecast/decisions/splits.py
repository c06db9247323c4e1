"""The splits of a budget between size and tokens. `allocate` and `target` search them alike."""

from dataclasses import dataclass, replace

import numpy as np

from bayes_forecast.decisions.curves import lowest
from bayes_forecast.decisions.decision import DRAWS
from bayes_forecast.decisions.scaled_run import ScaledRun
from bayes_forecast.fitting import Fit
from bayes_forecast.inference.posterior import Posterior
from bayes_forecast.runs.sizing import USUAL_TOKENS_PER_PARAM

# A split is the log of its size over the size at 20 tokens per parameter, on the same training
# compute. These reach far beyond any real run.
SPLITS = np.linspace(-8, 8, 161)
COARSE_SPLITS = SPLITS[::4]  # enough where only a smooth trend is wanted


@dataclass(frozen=True)
class Budget:
    """FLOPs for training a model of size N on D tokens and serving S tokens: 6ND + 2NS."""

    flops: float
    served_tokens: float = 0.0

    def runs(self, splits: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The sizes and lengths that use it up: N = C / (S + sqrt(S² + 6 C D/N))."""
        ratios = USUAL_TOKENS_PER_PARAM * np.exp(-2 * splits)
        served = self.served_tokens
        sizes = self.flops / (served + np.sqrt(served**2 + 6 * ratios * self.flops))
        return sizes, ratios * sizes

    def split_of(self, size: float) -> float:
        """The inverse of `runs`. Infinite for a size whose serving leaves nothing to train it."""
        ratio = (self.flops - 2 * self.served_tokens * size) / (6 * size**2)
        if ratio <= 0:
            return np.inf
        return float(np.log(USUAL_TOKENS_PER_PARAM / ratio) / 2)


def typical_log_loss(
    fit: Fit, hero: ScaledRun, budget: Budget, splits: np.ndarray = SPLITS, count: int = DRAWS
) -> np.ndarray:
    """Joint draws of a typical run's final log loss at each split, as `(count, splits)`."""
    rng = np.random.default_rng(fit.seed)
    forecasts = hero.predict(fit, *budget.runs(splits), count)
    return np.concatenate([forecast.trend().sample(rng)[0] for forecast in forecasts])


def best_split(
    fit: Fit, hero: ScaledRun, budget: Budget, splits: np.ndarray = SPLITS, count: int = DRAWS
) -> float:
    """The split to train: the median of the draws' optima."""
    optima, _ = lowest(splits, typical_log_loss(fit, hero, budget, splits, count))
    return float(np.median(optima))


def able_to_split(fit: Fit, hero: ScaledRun) -> Fit | None:
    """The fit without the variants that see compute alone, or None if that leaves none."""
    if hero.sizing == "compute":
        return None
    able = {each: weight for each, weight in fit.weighted if _tells_splits_apart(each, hero)}
    if not able:
        return None
    total = sum(able.values())
    weights = tuple(weight / total for weight in able.values())
    return replace(fit, components=tuple(able), weights=weights)


def _tells_splits_apart(component: Posterior, hero: ScaledRun) -> bool:
    model = component.model
    points = hero.ends(model.data.scaling, *Budget(hero.flops).runs(np.array([-1.0, 0.0, 1.0])))
    # Repeats or a change of mix would tell the splits apart for any law.
    log_loss = model.log_law(component.draws(1), points.without_terms())
    return not np.allclose(log_loss, log_loss[:, :1], rtol=0, atol=1e-9)
