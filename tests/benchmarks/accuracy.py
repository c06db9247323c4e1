"""The figures of benchmark scores in docs/benchmarks.md.

    python -m tests.benchmarks.accuracy JOB [CASES]

    routes CASES       each route by itself, the mixture, and the mean of the tasks
    own-losses CASES   how many of the tasks' own losses end inside their 90% intervals
    left-out CASES     the constants chosen again without each family
    simulated          coverage on ladders drawn from the model
    nuts               the quick sampler against NUTS on the PyMC model

CASES holds a folder for each case, with ladder.csv, hero.csv and tasks.csv. The loss is fitted by
Laplace's method, except in own-losses, which is `forecast` as a user runs it.
"""

import argparse
from collections import Counter, defaultdict
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pandas as pd

import bayes_forecast as bf
from bayes_forecast.accuracy import link
from bayes_forecast.accuracy.routes import ScoreModel
from bayes_forecast.accuracy.sampling import sample_links
from bayes_forecast.accuracy.scores import ladder_scores, live_scores
from bayes_forecast.accuracy.tasks import read_tasks
from bayes_forecast.accuracy.weights import backtest_rungs
from bayes_forecast.evaluation.scores import average, score_checkpoints
from bayes_forecast.fitting import laplace_fit
from bayes_forecast.intervals import summarise
from bayes_forecast.planning import resolve_hero
from bayes_forecast.threads import single_threaded
from tests.accuracy.simulation import coverage_of_simulations, scored_ladder

FIGURES = ["error", "score", "in_50", "in_90", "width_90"]
PLAN = "^(?!loss|acc_)"


def prior(name, low, high):
    return patch.dict(link.PARAMETERS, {name: link.PARAMETERS[name]._replace(low=low, high=high)})


# Each constant that was moved after looking at the cases, with a value on either side of today's.
CHOICES = {
    "ceiling": [prior("ceiling", 0.52, 0.967), prior("ceiling", 0.25, 0.98)],
    "steepness": [prior("steepness", 0.13, 0.97), prior("steepness", 0.07, 0.55)],
    "bend": [prior("bend", 2e-6, 0.008), prior("bend", 1e-4, 0.05)],
    "drift": [patch.object(link, "DRIFT", 0.015), patch.object(link, "DRIFT", 0.006)],
    "fading": [patch.object(link, "FADING", 0.0), patch.object(link, "FADING", 0.2)],
    "run share": [patch.object(link, "RUN_SHARE", 0.4), patch.object(link, "RUN_SHARE", 0.15)],
}


def model_of(ladder, plan, requests, draws):
    fit = laplace_fit(bf.load_model("default"), bf.read_ladder(ladder, metric="loss"))
    tasks, scores, _ = ladder_scores([ladder], fit.ladder, requests)
    hero, _ = resolve_hero(fit.ladder, None, plan)
    return ScoreModel(fit, tasks, scores, hero, scores[:0], draws)


def case_folders(folder):
    return sorted(path.parent for path in folder.glob("*/tasks.csv"))


def read_cases(folder, draws):
    for case in case_folders(folder):
        hero = pd.read_csv(case / "hero.csv")
        requests, _ = read_tasks(case / "tasks.csv")
        model = model_of(case / "ladder.csv", hero.filter(regex=PLAN), requests, draws)
        yield case.name, model, hero


def scored(name, model, hero, draws, mean=False, after=0.0):
    progress = np.where(model.hero.progress > after, model.hero.progress, 0)
    outcomes = hero[[task.name for task in model.tasks]].to_numpy().T
    if mean:
        draws = draws.mean(axis=1, keepdims=True)
        outcomes = outcomes.mean(axis=0, keepdims=True)
    parts = []
    for task, outcome in enumerate(outcomes):
        scores = score_checkpoints(summarise(draws[:, task]), outcome, progress, relative=False)
        parts.append(scores.assign(task=task, run=hero["run"]))
    return pd.concat(parts).assign(family=name.split("-")[0], case=name)


def by_family(scores):
    table = average(pd.concat(scores), ["case", "task", "run"], keep=["family"])
    return table.set_index("family")[FIGURES]


def show(title, table):
    with_mean = pd.concat([table, table.mean().to_frame("mean").T])
    print(f"\n{title}\n{with_mean.round(2).to_string()}", flush=True)


def each_route(folder):
    found = defaultdict(list)
    for name, model, hero in read_cases(folder, 1000):
        posteriors = model.sample()
        weights = backtest_rungs(model).weights
        alone = dict.fromkeys(weights, 1e-9)
        mixtures = {route: alone | {route: 1.0} for route in model.links}
        mixtures |= {"even": dict.fromkeys(weights, 1.0), "weighted": weights}
        for title, shares in mixtures.items():
            draws = model.predict(posteriors, shares).draws
            found[title].append(scored(name, model, hero, draws))
        found["the mean of the tasks"].append(scored(name, model, hero, draws, mean=True))

        is_seen = model.hero.progress <= 0.3
        if is_seen.any():
            found["the last 70%"].append(scored(name, model, hero, draws, after=0.3))
            live = live_scores(hero[is_seen], model.hero, model.tasks, "loss", perplexity=False)
            updated = replace(model, live=live.table)
            draws = updated.predict(updated.sample(), weights).draws
            found["the same, with 30% seen"].append(scored(name, model, hero, draws, after=0.3))
    for title, scores in found.items():
        show(title, by_family(scores))


def own_losses(folder):
    sides = Counter()
    for case in case_folders(folder):
        hero = pd.read_csv(case / "hero.csv")
        for metric in pd.read_csv(case / "tasks.csv")["loss"].dropna():
            fit = bf.fit(case / "ladder.csv", metric=metric)
            table = bf.forecast(fit, hero.filter(regex=PLAN)).table
            is_outside = [hero[metric] < table["lower_90"], hero[metric] > table["upper_90"]]
            sides.update(np.select(is_outside, ["below", "above"], "inside").tolist())
    print(dict(sides))


def left_out(folder):
    cases = list(read_cases(folder, 600))

    def run(changes, family=""):
        scores = []
        with ExitStack() as stack:
            for change in changes:
                stack.enter_context(change)
            for name, model, hero in cases:
                if name.startswith(family):
                    model = replace(model, routes=("loss", "direct"))
                    draws = model.predict(model.sample(200), {"loss": 1.0, "direct": 1.0}).draws
                    scores.append(scored(name, model, hero, draws))
        return by_family(scores)

    today = run([])
    show("today's constants", today)
    tried = {}
    for name, changes in CHOICES.items():
        tried[name] = [run([change])["score"] for change in changes]
    results = []
    for family in today.index:
        # Today's value is no candidate, since it has seen this family.
        chosen = []
        for name, scores in tried.items():
            best = np.argmin([score.drop(family).mean() for score in scores])
            chosen.append(CHOICES[name][best])
        results.append(run(chosen, family))
    show("chosen on the other families", pd.concat(results))


def simulated():
    plan = pd.DataFrame({"params": [7e9], "total_tokens": [1e12], "tokens": [1e12]})
    model = model_of(scored_ladder(), plan, {}, 500)
    inside = coverage_of_simulations(model.fit, model.hero, ladders=200, tasks=3, seed=0)
    print(f"inside the 90% interval: {inside[:, :-1].mean():.1%} of scores")
    print(f"and {inside[:, -1].mean():.1%} of their means")


def nuts():
    import pymc as pm

    from bayes_forecast.accuracy.pymc_model import build_model

    plan = pd.DataFrame({"params": [7e9], "total_tokens": [1e12]})
    model = model_of(scored_ladder(checkpoints=3), plan, {}, 4000)
    links = [placed.link for placed in model.links["loss"].values()][:2]
    quick = sample_links(links, 4000, np.random.default_rng(0), 2000).z
    with build_model(links):
        trace = pm.sample(500, tune=400, chains=4, cores=1, random_seed=0, progressbar=False)
    for name in link.PARAMETERS:
        for index, z in enumerate(quick):
            ours = np.quantile(link.parameters(z)[name], [0.05, 0.5, 0.95])
            theirs = np.quantile(trace.posterior[name].values[..., index], [0.05, 0.5, 0.95])
            task = links[index].task.name
            print(f"{name:12}{task:15} quick {ours.round(4)}  NUTS {theirs.round(4)}")


def main():
    jobs = {
        "routes": each_route,
        "own-losses": own_losses,
        "left-out": left_out,
        "simulated": simulated,
        "nuts": nuts,
    }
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
