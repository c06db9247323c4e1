"""Fit every metric that matches a pattern."""

from collections.abc import Iterable, Mapping
from concurrent.futures import Executor

from bayes_forecast.analysis.batch import Job, fit_all
from bayes_forecast.analysis.fitting import as_ladder, check_sampling
from bayes_forecast.analysis.metrics.mean import MEAN
from bayes_forecast.errors import InputError
from bayes_forecast.model.catalogue import ModelSource, load_model
from bayes_forecast.model.variant import PriorSetting
from bayes_forecast.posterior.fit import DEFAULT_SEED
from bayes_forecast.posterior.metrics_fit import MetricsFit
from bayes_forecast.readers import NOT_YET, Source, read_runs
from bayes_forecast.runs.runset import Ladder


def fit_metrics(
    ladder: Source | Mapping[str, Ladder],
    metric: str = "loss_*",
    *,
    model: ModelSource = "default",
    priors: Mapping[str, PriorSetting] | None = None,
    floor: float | None = None,
    exclude: Iterable[str] = (),
    perplexity: bool = False,
    seed: int = DEFAULT_SEED,
    draws: int | None = None,
    executor: Executor | None = None,
) -> MetricsFit:
    """Fit each metric that matches the glob `metric`, as `fit` would fit it alone, with one compilation.

    `ladder` is a path, a DataFrame, or ladders by metric. The fits run on `executor` if one is given, and else
    on this machine's cores. A metric that cannot be fitted goes into `failures`, and the others are kept.
    """
    check_sampling(seed, draws)
    variant = load_model(model).with_priors(priors, floor=floor)
    ladders = ladder if isinstance(ladder, Mapping) else read_runs(ladder, metric=metric, perplexity=perplexity)
    if MEAN in ladders:
        raise InputError(f"A metric is named {MEAN!r}, as the mean over all is. Give a pattern that leaves it out.")
    excluded = [exclude] if isinstance(exclude, str) else list(exclude)
    jobs, failures = {}, {}
    for name, one in ladders.items():
        try:
            jobs[name] = Job(variant, as_ladder(_fittable(one), exclude=excluded), seed, draws)
        except InputError as problem:
            failures[name] = str(problem)
    fits, failed = fit_all(jobs, executor)
    return MetricsFit(metric, require_any(fits, failures | failed, "fitted"), failures | failed)


def require_any[Result](results: dict[str, Result], failures: Mapping[str, str], verb: str) -> dict[str, Result]:
    if not results:
        causes = [f"{name}: {reason}" for name, reason in failures.items()]
        raise InputError(f"No metric could be {verb}. {causes[0] if causes else 'None was given.'}")
    return results


def _fittable(ladder: Ladder) -> Ladder:
    if ladder.notes and ladder.notes[-1].startswith(NOT_YET):
        raise InputError(ladder.notes[-1].removeprefix(NOT_YET).strip())
    return ladder
