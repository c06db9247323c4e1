"""The table of commands: for each, the function that runs it, under its row of flags.

A function gets a `Call`, and returns a result to deliver, or else its exit status. The library is
reached through `bf`, which imports a name when it is first used, so that `--help` is instant.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum
from pathlib import Path
from typing import TYPE_CHECKING, Any

import bayes_forecast as bf
from bayes_forecast.cli import flags
from bayes_forecast.cli.flags import (
    CHECKPOINTS,
    DATES,
    FIT,
    HERO,
    INTERVAL,
    LADDER,
    LADDER_OR_FIT,
    OUTPUT,
    READING,
    Flag,
    flag,
    group,
    number,
    repeated,
    switch,
)
from bayes_forecast.cli.privacy import shown_path
from bayes_forecast.cli.steps import Call, is_saved, print_json
from bayes_forecast.errors import InputError, option
from bayes_forecast.files import new_file

if TYPE_CHECKING:
    from bayes_forecast.results import Result

type Run = Callable[[Call], Result | int | None]

ALARM_STATUS = 3
TUNED_PLAN = ("hero", "name", "params", "total_tokens", "total_flops", "batch_tokens", "peak_lr")


class Stage(Enum):
    """When a command is used: its heading in `--help`."""

    BEFORE_LADDER = "before the ladder"
    BEFORE_LAUNCH = "before launch"
    DURING_RUN = "during the run"
    AFTERWARDS = "afterwards"


@dataclass(frozen=True)
class Command:
    name: str
    stage: Stage
    help: str
    example: str  # its arguments
    flags: Sequence[Flag]
    run: Run
    presenter: str | None  # the module in `report` whose files `--out` must have space for


COMMANDS: dict[str, Command] = {}


def command(
    name: str,
    stage: Stage,
    help: str,
    *,
    example: str,
    flags: Sequence[Flag],
    presenter: str | None = None,
) -> Callable[[Run], Run]:
    """Add a row to the table. `--help` lists each stage's commands in this order."""

    def register(run: Run) -> Run:
        COMMANDS[name] = Command(name, stage, help, example, flags, run, presenter)
        return run

    return register


# Before the ladder


@command(
    "demo",
    Stage.BEFORE_LADDER,
    "sign off Marin's 535B run from its ladder, and replay what it then did",
    example="--out demo/",
    flags=flags.output("DIR", "a folder for the files (default: demo)", default=Path("demo")),
    presenter="demo",
)
def demo(call: Call) -> None:
    from bayes_forecast.demo import run_demo
    from bayes_forecast.report.outputs import write_result
    from bayes_forecast.sentences.demo import where_next

    assert call.out
    result = run_demo()
    write_result(result.tracking, call.out / "voyage", call.overwrite, call.command_line)
    call.deliver(result)
    if not call.json:
        print("\n" + where_next(shown_path(call.out)))


@command(
    "design",
    Stage.BEFORE_LADDER,
    "choose the rungs to train within a budget, or more for a ladder",
    example="--params 7B --total-tokens 4T --budget 1% --out design/",
    flags=[
        flag("source", "LADDER|FIT", "the rungs that exist, if any", nargs="?", default=None),
        flag(
            "--budget",
            "FLOPS|SHARE",
            "what the rungs may cost together, such as 1e21, or 1% of the hero",
            required=True,
        ),
        flag("--candidates", "PLAN", "a plan file of the runs that you can train (default: any)"),
        *READING,
        *HERO,
        *FIT,
        *OUTPUT,
    ],
    presenter="design",
)
def design(call: Call) -> Result:
    if call.keywords["source"] is not None:
        fit = call.fit()
        return bf.design(fit, **call.keywords)
    del call.keywords["source"]
    for keyword in call.given(*READING, *FIT):
        if keyword not in ("model", "priors"):
            raise InputError(
                f"{option(keyword)} is about a ladder. Give one, or leave it out.", "needs_ladder"
            )
    return bf.design(**call.keywords)


@command(
    "models",
    Stage.BEFORE_LADDER,
    "list the model variants, or print one's file to copy and edit",
    example="default > mine.toml",
    flags=[flag("name", "NAME", "the variant to print", nargs="?", default=None), flags.JSON],
)
def models(call: Call) -> None:
    from bayes_forecast.model.laws import find_law
    from bayes_forecast.model.variants import model_path
    from bayes_forecast.report.blocks import Table
    from bayes_forecast.report.terminal import show

    name = call.keywords["name"]
    variants = [bf.load_model(each) for each in ([name] if name else bf.list_models())]
    if call.json:
        print_json({"models": [variant.model_dump(exclude_none=True) for variant in variants]})
    elif name:
        print(model_path(name).read_text(encoding="utf-8"), end="")
    else:
        rows = []
        for variant in variants:
            needs = ", ".join(sorted(find_law(variant.law).needs))
            rows.append([variant.name, needs, variant.description])
        show([Table(["model", "needs", "what it is"], rows, text_columns=3)])


# Before launch


@command(
    "init",
    Stage.BEFORE_LAUNCH,
    "draft a ladder.toml from training logs, marking what is left to fill in",
    example="logs/ --metric eval/loss",
    flags=[
        flag("sources", "PATH", "log files, folders, W&B runs or MLflow stores", nargs="+"),
        *READING,
        *flags.output(
            "FILE", "default: ladder.toml", type=flags.file_name, default=Path("ladder.toml")
        ),
    ],
)
def init(call: Call) -> None:
    from bayes_forecast.cli import logs

    logs.run_init(call)


@command(
    "import",
    Stage.BEFORE_LAUNCH,
    "write logs as a tidy table, and say what was read and dropped",
    example="ladder.toml --metric 'loss_*'",
    flags=[
        flag("source", "SOURCE", "a ladder.toml, log file, folder, W&B run or MLflow store"),
        *READING,
        *flags.output(
            "FILE", "default: ladder.csv", type=flags.file_name, default=Path("ladder.csv")
        ),
    ],
)
def import_logs(call: Call) -> None:
    from bayes_forecast.cli import logs

    logs.run_import(call)


@command(
    "signoff",
    Stage.BEFORE_LAUNCH,
    "one page on a planned run: loss, scores, size, rate, trust and risks",
    example="ladder.csv --params 23B --total-tokens 18T --out launch/",
    flags=[
        LADDER_OR_FIT,
        flag("--served-tokens", "N", "judge the size with the cost of serving these", type=number),
        flag("--sweep", "SWEEP", "runs at several learning rates, if the ladder has none"),
        switch("--mup", "the sweep's rates are muP base rates"),
        *READING,
        *flags.SCORES,
        *HERO,
        *CHECKPOINTS,
        *DATES,
        *FIT,
        *OUTPUT,
    ],
    presenter="signoff",
)
def signoff(call: Call) -> Result:
    source = _loaded(*call.saved_source()) if call.is_saved else call.keywords.pop("source")
    return bf.signoff(source, **call.keywords)


def _loaded(source: str, metric: str | None) -> bf.Fit | bf.AccuracyForecast:
    from bayes_forecast.storage import one_of

    saved = bf.load(source)
    return saved if isinstance(saved, bf.AccuracyForecast) else one_of(saved, source, metric)


@command(
    "forecast",
    Stage.BEFORE_LAUNCH,
    "forecast a hero run's loss at every checkpoint",
    example="ladder.csv --params 23B --total-tokens 18T --out hero/",
    flags=[LADDER_OR_FIT, *READING, INTERVAL, *HERO, *CHECKPOINTS, *DATES, *FIT, *OUTPUT],
    presenter="forecast",
)
def forecast(call: Call) -> Result:
    from bayes_forecast.runs.calendar import Calendar

    # Bad dates are refused now, rather than after the fit.
    Calendar.of(call.keywords.get("tokens_per_day"), call.keywords.get("start_date"))
    fit = _one_fit_or_many(call)
    if isinstance(fit, bf.Fit):
        return bf.forecast(fit, **call.keywords)
    return bf.forecast_metrics(fit, **call.keywords)


def _one_fit_or_many(call: Call) -> bf.Fit | bf.MetricsFit:
    from bayes_forecast.readers import read_runs
    from bayes_forecast.storage import is_pattern, load_some, one_of

    if call.is_saved:
        source, metric = call.saved_source()
        fit = load_some(source, metric)
        return fit if isinstance(fit, bf.MetricsFit) else one_of(fit, source, metric)
    pattern = call.keywords.get("metric", "")
    if not is_pattern(pattern):
        return call.fit()
    ladders = read_runs(call.keywords.pop("source"), **call.take(*READING))
    fullest = max(ladders.values(), key=lambda ladder: len(ladder.plans))
    if len(fullest.plans) > 1:
        call.check_hero(fullest)
    return bf.fit_metrics(ladders, pattern, **call.take(*FIT))


@command(
    "accuracy",
    Stage.BEFORE_LAUNCH,
    "forecast a hero run's benchmark scores, and their mean",
    example="ladder.toml --task 'eval/*/acc_norm' --params 7B --total-tokens 4T",
    flags=[
        flag(
            "source",
            "LADDER|FIT",
            "a ladder with scores, a saved accuracy.nc, or a fit.nc with --scores",
        ),
        *READING,
        *flags.SCORES,
        *group(
            flags.THE_SCORES,
            flag("--live", "LOG", "the running hero's scores so far"),
            repeated(
                "--at-least",
                "[TASK=]SCORE",
                "say how likely this score is, on the mean or on one task, such as mmlu=60%",
            ),
        ),
        INTERVAL,
        *HERO,
        *CHECKPOINTS,
        *FIT,
        *OUTPUT,
    ],
    presenter="accuracy",
)
def accuracy(call: Call) -> Result:
    from bayes_forecast.accuracy.tasks import MEAN

    if "at_least" in call.keywords:
        goals = [text.rpartition("=") for text in call.keywords["at_least"]]
        call.keywords["at_least"] = [(task or MEAN, score) for task, _, score in goals]
    source: Any = call.keywords.pop("source")
    if (Path(source) / "accuracy.nc").is_file():
        source = str(Path(source) / "accuracy.nc")
    if is_saved(source):
        source = _loaded(source, call.keywords.get("metric"))
    return bf.forecast_accuracy(source, **call.keywords)


@command(
    "tune",
    Stage.BEFORE_LAUNCH,
    "find a hero run's best learning rate and batch size, from sweeps",
    example="sweep.csv --params 7B --total-tokens 1T --out tune/",
    flags=[
        flag("source", "SWEEP|FIT", "runs at several rates, diverged ones too; or their fit.nc"),
        switch("--mup", "the rates are muP base rates"),
        *READING,
        INTERVAL,
        *group(
            "the hero (a batch is held fixed, and a rate is judged)",
            *(each for each in HERO if each.keyword in TUNED_PLAN),
        ),
        flags.PRIOR,
        flags.EXCLUDE,
        flags.SEED,
        flags.DRAWS,
        *OUTPUT,
    ],
    presenter="tuning",
)
def tune(call: Call) -> Result:
    from bayes_forecast.storage import load_one

    is_saved_fit = call.is_saved
    source = call.keywords.pop("source")
    if is_saved_fit:
        source = load_one(source, call.keywords.pop("metric", None))
    return bf.tune(source, **call.keywords)


@command(
    "allocate",
    Stage.BEFORE_LAUNCH,
    "split a budget of compute between size and tokens",
    example="ladder.csv --total-flops 1e23",
    flags=[
        LADDER_OR_FIT,
        flag(
            "--within",
            "LOSS",
            "the loss that a nearly best size may give up (default: 0.01)",
            type=number,
        ),
        flag("--served-tokens", "N", "tokens to serve, also paid from the budget", type=number),
        *READING,
        *HERO,
        *FIT,
        *OUTPUT,
    ],
    presenter="allocation",
)
def allocate(call: Call) -> Result:
    fit = call.fit()
    return bf.allocate(fit, **call.keywords)


@command(
    "target",
    Stage.BEFORE_LAUNCH,
    "say whether, when and with what compute a loss is reached",
    example="hero/fit.nc --loss 2.05",
    flags=[
        LADDER_OR_FIT,
        flag("--loss", "LOSS", "the loss to reach", type=number, required=True),
        flag("--probability", "P", "find the compute that gives this (default: 0.9)", type=number),
        *group(
            "a running hero",
            flag("--live", "LOG", "answer from where this log stands"),
            flags.EVENTS,
            flags.SAME_METRIC,
            flags.REPLAN_FROM,
        ),
        *DATES,
        *READING,
        *HERO,
        *CHECKPOINTS,
        *FIT,
        *OUTPUT,
    ],
    presenter="target",
)
def target(call: Call) -> Result:
    fit = call.fit(needs_hero="live" not in call.keywords)
    return bf.target(fit, **call.keywords)


@command(
    "speedup",
    Stage.BEFORE_LAUNCH,
    "say how much compute a new recipe saves, and rank several",
    example="old.csv new.csv --total-flops 1e23",
    flags=[
        flag(
            "sources",
            "LADDER",
            "each recipe's ladder or saved fit, the baseline first; or one table of all recipes",
            nargs="+",
        ),
        flag("--by", "COLUMN", "the column that names each run's recipe (default: recipe)"),
        flag("--baseline", "RECIPE", "the recipe to set the others against (default: the first)"),
        *READING,
        *HERO,
        *FIT,
        *OUTPUT,
    ],
    presenter="speedup",
)
def speedup(call: Call) -> Result:
    from bayes_forecast.decisions.recipes import recipe_names
    from bayes_forecast.storage import load_one

    sources = call.keywords.pop("sources")
    reading = call.take(*READING)
    recipes: dict[str, bf.Fit | bf.Ladder] = {}
    for name, source in zip(recipe_names(sources), sources, strict=True):
        if is_saved(source):
            recipes[name] = load_one(source, reading.get("metric"))
        else:
            recipes[name] = bf.read_ladder(source, **reading)
    return bf.speedup(recipes, **call.keywords)


@command(
    "next-rung",
    Stage.BEFORE_LAUNCH,
    "rank runs by how much they would narrow the forecast",
    example="hero/fit.nc --budget 1e22",
    flags=[
        LADDER_OR_FIT,
        flag("--budget", "FLOPS|SHARE", "the most that the run may cost: 1e22, or 1% of the hero"),
        flag("--candidates", "PLAN", "a plan file of runs to rank (default: a spread of runs)"),
        *READING,
        *HERO,
        *FIT,
        *OUTPUT,
    ],
    presenter="next_rung",
)
def next_rung(call: Call) -> Result:
    fit = call.fit()
    return bf.next_rung(fit, **call.keywords)


@command(
    "diagnose",
    Stage.BEFORE_LAUNCH,
    "say whether a fit can be believed, and what to do if not",
    example="hero/fit.nc --out hero/",
    flags=[LADDER_OR_FIT, *READING, *HERO, *FIT, *OUTPUT],
    presenter="diagnosis",
)
def diagnose(call: Call) -> Result:
    # A saved fit holds its ladder, so `diagnose` can fit it again without a run.
    excluded = call.take(flags.EXCLUDE) if call.is_saved else {}
    fit = call.fit(needs_hero=bool(call.given(*HERO)))
    return bf.diagnose(fit, **excluded, **call.keywords)


@command(
    "compare",
    Stage.BEFORE_LAUNCH,
    "rank the model variants by how they extrapolate, and combine them",
    example="ladder.csv --params 23B --total-tokens 18T --out compared/",
    flags=[LADDER, *READING, *HERO, *flags.several_fits("all of them"), *OUTPUT],
    presenter="comparison",
)
def compare(call: Call) -> Result:
    if call.is_saved:
        message = f"{call.keywords['source']} is a saved fit, and comparing needs new ones."
        raise InputError(f"{message} Give the ladder instead.", "saved_fit")
    ladder = call.ladder()
    return bf.compare(ladder, **call.keywords)


@command(
    "prior",
    Stage.BEFORE_LAUNCH,
    "show the curves that a model expects before any fit",
    example="ladder.csv --params 23B --total-tokens 18T --out prior/",
    flags=[LADDER, *READING, *HERO, *(each for each in FIT if each != flags.DRAWS), *OUTPUT],
    presenter="prior_predictive",
)
def prior(call: Call) -> Result:
    ladder = call.ladder()
    return bf.prior_predictive(ladder, **call.keywords)


# During the run


@command(
    "track",
    Stage.DURING_RUN,
    "judge a live run against its forecast, update it, and raise alarms",
    example="hero/fit.nc live.csv --events events.csv --out today/",
    flags=[
        flag("source", "FIT", "the fit.nc that `forecast` wrote; it is only read"),
        flag(
            "live",
            "LIVE",
            "the hero's log so far, or one for each launch: step or tokens, and the loss",
            nargs="+",
        ),
        *READING,
        flags.SAME_METRIC,
        flag("--batch-tokens", "N", "tokens in a step, in place of the saved plan's", type=number),
        INTERVAL,
        switch("--refit", "sample again, with the log among the data"),
        flag("--as-of", "DAY", "say what was known at the end of that day, or at that time"),
        *group(
            "alarms",
            flags.EVENTS,
            repeated("--watch", "NAME", "another metric in LIVE, such as grad_norm or throughput"),
            flag("--since", "STEP", "acknowledge earlier alarms, until they grow", type=number),
            flag(
                "--stale-after-hours",
                "N",
                "how long the log may be silent (default: three of its usual gaps)",
                type=number,
            ),
            switch("--fail-on-alarm", f"exit {ALARM_STATUS} on an alarm, a failure or a stale log"),
        ),
        *group(
            "where the team looks",
            flag(
                "--notify",
                "URL",
                "a webhook to tell when the status changes (default: $BAYES_FORECAST_NOTIFY)",
                secret=True,
            ),
            repeated(
                "--publish",
                "KIND:WHERE",
                "tensorboard:DIR, wandb:ENTITY/PROJECT, mlflow:URI or prometheus:FILE",
                secret=True,
            ),
            switch("--follow", "poll the log until the run ends"),
            flag("--poll-seconds", "N", "the wait between polls (default: 60)", type=number),
            switch("--details", "print the options, alarms and events too"),
        ),
        *group(
            "a changed plan",
            flag("--hero", "PLAN", "a file with the whole plan as it stands now"),
            flag("--phases", "PHASES", "the phases from --replan-from on, or of the whole run"),
            flags.REPLAN_FROM,
            flags.plan_flag("total_tokens"),
            flags.plan_flag("final_lr_fraction"),
            flags.plan_flag("decay_fraction"),
            Flag(
                "--schedule",
                "learning-rate decay",
                {"choices": ("cosine", "linear", "wsd", "constant")},
            ),
            repeated(
                "--option",
                "NAME=PHASES",
                "a row of your own for options.csv: the phases from now on",
                dest="options",
                type=flags.pair,
                action=flags.Pairs,
            ),
        ),
        *group("dates, unless the log has timestamps", *DATES),
        *OUTPUT,
    ],
    presenter="tracking",
)
def track(call: Call) -> int:
    from bayes_forecast.cli.track import run_track

    fail_on_alarm = call.keywords.pop("fail_on_alarm", False)
    is_sick = run_track(call)
    return ALARM_STATUS if fail_on_alarm and is_sick else 0


# Afterwards


@command(
    "backtest",
    Stage.AFTERWARDS,
    "forecast runs that have finished from their ladders, and score that",
    example="runs.csv --hero-flops 1e21 --baselines --out backtest/",
    flags=[
        *flags.CASES,
        switch("--baselines", "also score the two least-squares fits"),
        flag("--seen", "SHARE", "track this share of each hero first, such as 0.3", type=number),
        *READING,
        *flags.several_fits("default"),
        *OUTPUT,
    ],
    presenter="backtest",
)
def backtest(call: Call) -> Result:
    return bf.backtest(**call.keywords)


@command(
    "calibrate",
    Stage.AFTERWARDS,
    "learn priors and error sizes from finished runs, as a file for --model",
    example="last_year.csv --hero-flops 1e21 --out mine.toml",
    flags=[
        *flags.CASES,
        *READING,
        *group(
            "the fit",
            flag("--model", "NAME|FILE", "the variant to start from (default: default)"),
            flags.EXCLUDE,
            flags.BEST,
            flags.SEED,
            flags.DRAWS,
        ),
        *flags.output(
            "FILE.toml|DIR",
            "the variant file; or a folder, for variant.toml with the scores and a report",
        ),
    ],
)
def calibrate(call: Call) -> Result | None:
    if not call.out or call.out.suffix != ".toml":
        call.check_folder("calibration")
        return bf.calibrate(**call.keywords)
    out = call.out_file()
    result = bf.calibrate(**call.keywords)
    with new_file(out, call.overwrite) as scratch:
        scratch.write_text(result.to_toml(), encoding="utf-8")
    call.show(result, [out])
    return None
