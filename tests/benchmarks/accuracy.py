"""The figures of docs/accuracy.md.

    python -m tests.benchmarks.accuracy routes CASES     each route by itself, the mixture, and the mean of tasks
    python -m tests.benchmarks.accuracy left-out CASES   the constants chosen again without each family
    python -m tests.benchmarks.accuracy simulated        coverage on ladders drawn from the model
    python -m tests.benchmarks.accuracy nuts             the quick sampler against NUTS on the PyMC model

CASES holds a folder for each case, with ladder.csv, hero.csv and tasks.csv. The loss is fitted by Laplace's method.
"""

import argparse
from collections import Counter
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pandas as pd

import bayes_forecast as bf
from bayes_forecast.accuracy import link, routes
from bayes_forecast.accuracy.routes import backtest_rungs
from bayes_forecast.accuracy.sampling import sample_links
from bayes_forecast.accuracy.scores import ladder_scores, live_scores, read_tasks
from bayes_forecast.evaluation.scores import average, score_checkpoints
from bayes_forecast.fitting import laplace_fit
from bayes_forecast.forecasting import resolve_hero
from bayes_forecast.intervals import summarise
from bayes_forecast.threads import single_threaded
from tests.accuracy.simulation import coverage_of_simulations, scored_ladder

FIGURES = ["error", "score", "in_50", "in_90", "width_90"]


def prior(name, low, high):
    return patch.dict(link.PRIORS, {name: link.PRIORS[name]._replace(low=low, high=high)})


# Each constant that was moved after looking at the cases, with a value on either side of today's.
CHOICES = {
    "ceiling": [prior("ceiling", 0.52, 0.967), prior("ceiling", 0.25, 0.98)],
    "steepness": [prior("steepness", 0.13, 0.97), prior("steepness", 0.07, 0.55)],
    "drift": [patch.object(link, "DRIFT", 0.015), patch.object(link, "DRIFT", 0.006)],
    "fading": [patch.object(link, "FADING", 0.0), patch.object(link, "FADING", 0.2)],
    "run share": [patch.object(link, "RUN_SHARE", 0.4), patch.object(link, "RUN_SHARE", 0.15)],
}


def chain_of(ladder, plan, given, draws):
    fit = laplace_fit(bf.load_model("default"), bf.read_ladder(ladder, metric="loss"))
    tasks, scores, _ = ladder_scores([ladder], fit.ladder, given)
    return routes.Chain(
        fit, tasks, scores, resolve_hero(fit.ladder, None, plan)[0], scores[:0], draws
    )


def read_cases(folder, draws):
    for case in sorted(path.parent for path in folder.glob("*/tasks.csv")):
        hero = pd.read_csv(case / "hero.csv")
        plan = hero.filter(regex="^(?!loss|acc_)")
        yield (
            case.name,
            chain_of(case / "ladder.csv", plan, read_tasks(case / "tasks.csv"), draws),
            hero,
        )


def scored(name, chain, hero, draws, mean=False, after=0.0):
    progress = np.where(chain.hero.progress > after, chain.hero.progress, 0)
    truth = hero[[task.name for task in chain.tasks]].to_numpy().T
    if mean:
        draws, truth = draws.mean(axis=1, keepdims=True), truth.mean(axis=0, keepdims=True)
    return pd.concat(
        score_checkpoints(
            pd.DataFrame(summarise(draws[:, i])), truth[i], progress, relative=False
        ).assign(family=name.split("-")[0], case=name, task=i, run=hero["run"])
        for i in range(len(truth))
    )


def by_family(scores):
    return (
        average(pd.concat(scores), ["case", "task", "run"], keep=["family"])
        .reset_index()
        .set_index("family")[FIGURES]
    )


def show(title, table):
    print(
        f"\n{title}\n{pd.concat([table, table.mean().to_frame('mean').T]).round(2).to_string()}",
        flush=True,
    )


def each_route(folder):
    found, sides = {}, []
    for name, chain, hero in read_cases(folder, 1000):
        posteriors, weights = chain.sample(), (tried := backtest_rungs(chain)).weights
        print(
            f"{name}: its own largest rungs are off by {100 * tried.error:.1f}, with {tried.inside:.0%} inside"
        )
        for task in (task for task in chain.tasks if task.loss):
            low, high = np.exp(np.quantile(chain._log_losses[task.loss], [0.05, 0.95], axis=0))
            sides.append(
                np.select(
                    [hero[task.loss] < low, hero[task.loss] > high], ["below", "above"], "inside"
                )
            )
        mixtures = {
            route: {other: float(other == route) + 1e-9 for other in weights}
            for route in chain.links
        }
        for title, shares in (
            mixtures | {"even": dict.fromkeys(weights, 1.0), "weighted": weights}
        ).items():
            draws = chain.predict(posteriors, shares).draws
            found.setdefault(title, []).append(scored(name, chain, hero, draws))
        found.setdefault("the mean of tasks", []).append(
            scored(name, chain, hero, draws, mean=True)
        )
        if (seen := chain.hero.progress <= 0.3).any():
            live = live_scores(hero[seen], chain.hero, chain.tasks, "loss", perplexity=False).table
            for title, each in {
                "the last 70%": chain,
                "the last 70%, with 30% seen": replace(chain, live=live),
            }.items():
                draws = each.predict(each.sample(), weights).draws
                found.setdefault(title, []).append(scored(name, chain, hero, draws, after=0.3))
    for title, scores in found.items():
        show(title, by_family(scores))
    print(
        "\nthe tasks' own losses, against their 90% intervals:",
        dict(Counter(np.concatenate(sides).tolist())),
    )


def left_out(folder):
    cases = list(read_cases(folder, 600))

    def run(changes, family=""):
        scores = []
        with ExitStack() as stack:
            for change in changes:
                stack.enter_context(change)
            for name, chain, hero in cases:
                if name.startswith(family):
                    chain = replace(chain, routes=("loss", "direct"))
                    draws = chain.predict(chain.sample(200), {"loss": 1.0, "direct": 1.0}).draws
                    scores.append(scored(name, chain, hero, draws))
        return by_family(scores)

    today = run([])
    show("today's constants", today)
    tried = {
        name: [run([change])["score"] for change in changes] for name, changes in CHOICES.items()
    }
    results = []
    for family in today.index:
        # Today's value is no candidate, since it has seen this family.
        best = {
            name: np.argmin([score.drop(family).mean() for score in scores])
            for name, scores in tried.items()
        }
        results.append(run([CHOICES[name][index] for name, index in best.items()], family))
    show("chosen on the other families", pd.concat(results))


def simulated():
    chain = chain_of(
        scored_ladder(),
        pd.DataFrame({"params": [7e9], "total_tokens": [1e12], "tokens": [1e12]}),
        {},
        500,
    )
    inside = coverage_of_simulations(chain.fit, chain.hero, ladders=200, tasks=3, seed=0)
    print(
        f"inside the 90% interval: {inside[:, :-1].mean():.1%} of scores, {inside[:, -1].mean():.1%} of their means"
    )


def nuts():
    import pymc as pm

    from bayes_forecast.accuracy.pymc_model import build_model

    chain = chain_of(
        scored_ladder(checkpoints=3),
        pd.DataFrame({"params": [7e9], "total_tokens": [1e12]}),
        {},
        4000,
    )
    links = [made[0] for made in chain.links["loss"].values()][:2]
    quick = sample_links(links, 4000, np.random.default_rng(0), 2000).z
    posterior = pm.sample(
        500, tune=400, chains=4, cores=1, model=build_model(links), random_seed=0, progressbar=False
    ).posterior
    for name in link.PRIORS:
        for index, z in enumerate(quick):
            ours, theirs = link.parameters(z)[name], posterior[name].values[..., index]
            ends = [np.quantile(draws, [0.05, 0.5, 0.95]).round(3) for draws in (ours, theirs)]
            print(f"{name:12}{links[index].task.name:15} quick {ends[0]}  NUTS {ends[1]}")


def main():
    jobs = {"routes": each_route, "left-out": left_out, "simulated": simulated, "nuts": nuts}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("job", choices=jobs)
    parser.add_argument("cases", type=Path, nargs="*")
    args = parser.parse_args()
    with single_threaded():
        jobs[args.job](*args.cases)


if __name__ == "__main__":
    main()
