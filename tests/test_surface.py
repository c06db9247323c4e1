"""Everything that users may rely on, locked in fixtures/surface.txt.

A line may be added there, never changed or removed. `UPDATE_SURFACE=1 pytest tests/test_surface.py` adds them.
"""

import ast
import inspect
import json
import os
from pathlib import Path

import pandas as pd

import bayes_forecast as bf
from bayes_forecast.cli.main import build_parser
from bayes_forecast.model.features import CONSTANTS, FEATURES
from bayes_forecast.model.priors import Correlation, Prior
from bayes_forecast.readers.ladder_file import HeroEntry, LadderFile, RunEntry, Stage

LOCKED = Path(__file__).parent / "fixtures" / "surface.txt"
INTERNAL = {
    "members",
    "weights",
    "weighted",
    "predict",
    "sample",
    "issued",
    "plans",
    "checkpoints",
    "hero",
}
INTERNAL |= {"given_rates", "candidates", "reading_notes", "drift", "remarks", "problems"}
INHERITED = {"findings", "to_table", "to_dict", "plot"}
COMMANDS = [
    "import ladder.csv --out import/ladder.csv",
    "forecast hero/fit.nc --out forecast",
    "forecast domains.csv --metric loss_* --hero plan.csv --draws 50 --out forecast-metrics",
    "diagnose hero/fit.nc --out diagnose",
    "prior ladder.csv --hero plan.csv --out prior",
    "compare ladder.csv --hero plan.csv --model default --model compute --draws 50 --out compare",
    "track hero/fit.nc live.csv --out track-alarms",
    "track hero/fit.nc live.csv --events events.csv --out track",
    "track forecast-metrics/fit.nc domains_live.csv --metric loss_* --out track-metrics",
    "allocate hero/fit.nc --out allocate",
    "target hero/fit.nc --loss 2.05 --out target",
    "speedup ladder.csv new_recipe.csv --hero plan.csv --draws 50 --out speedup",
    "next-rung hero/fit.nc --budget 1e20 --out next-rung",
    "forecast hero/fit.nc --tokens-per-day 200B --start-date 2026-01-01 --out forecast-dates",
    "backtest ladder.csv --hero-flops 1e21 --draws 50 --out backtest",
    "calibrate ladder.csv --hero-flops 1e21 --draws 50 --out calibrate",
    "accuracy scored.csv --params 7B --total-tokens 1T --at-least 0.5 --draws 50 --out accuracy",
]


def library():
    for name in bf.__all__:
        thing = getattr(bf, name)
        if not inspect.isclass(thing):
            for position, parameter in enumerate(inspect.signature(thing).parameters.values()):
                place = (
                    f" at {position}" if parameter.kind is parameter.POSITIONAL_OR_KEYWORD else ""
                )
                yield f"python {name}({parameter.name}{place})"
        yield f"python {name}"
        if hasattr(thing, "__dataclass_fields__"):
            attributes = {
                *thing.__dataclass_fields__,
                *vars(thing),
                *INHERITED.intersection(dir(thing)),
            } - INTERNAL
            yield from (
                f"python {name}.{attribute}"
                for attribute in attributes
                if not attribute.startswith("_")
            )


def flags():
    for command, parser in build_parser()._subparsers._group_actions[0].choices.items():
        yield from (
            f"flag {command} {flag}" for action in parser._actions for flag in action.option_strings
        )


def stored_files():
    for table in (bf.Variant, Prior, Correlation, LadderFile, RunEntry, HeroEntry, Stage):
        yield from (f"toml {table.__name__.lower()}.{key}" for key in table.model_fields)
    for name in bf.list_models():
        variant = bf.load_model(name)
        yield from (f"variant {name} ({variant.law}) {prior}" for prior in variant.priors)
    yield from (f"law x.{name}" for name in (*FEATURES, *CONSTANTS))


def codes():
    """The words that the source passes as a `code`. Few inputs could raise them all."""
    nodes = [
        node
        for path in Path(bf.__file__).parent.rglob("*.py")
        for node in ast.walk(ast.parse(path.read_bytes()))
    ]
    places = {"InputError": 1, "Note": 1}
    for node in nodes:
        if isinstance(node, ast.FunctionDef):
            names = [argument.arg for argument in node.args.args if argument.arg != "self"]
            places |= {node.name: names.index("code")} if "code" in names else {}
    for call in (node for node in nodes if isinstance(node, ast.Call)):
        if (
            ast.unparse(call.func).endswith((".count", ".drop")) and len(call.args) < 2
        ):  # pandas', not a tally's
            continue
        place = places.get(ast.unparse(call.func).split(".")[-1], len(call.args))
        for given in (
            *call.args[place : place + 1],
            *(word.value for word in call.keywords if word.arg == "code"),
        ):
            choices = (given.body, given.orelse) if isinstance(given, ast.IfExp) else (given,)
            words = [choice.value for choice in choices if isinstance(choice, ast.Constant)]
            yield from (f"code {word}" for word in words if word.isidentifier())


def json_keys(result):
    for key, value in result.items():
        yield key
        # Findings and failures come and go with the data, so their keys are locked once, by `forecast`.
        if key not in ("findings", "skipped", "failures") and value and isinstance(value, list):
            yield from (
                f"{key}[].{inner}" for inner in (value[0] if isinstance(value[0], dict) else ())
            )


def outputs(cli):
    for line in COMMANDS:
        words = line.split()
        folder = Path(words[-1].split("/")[0])
        status, out, err = cli(*words, "--json")
        assert status == 0, err
        result = json.loads(out)
        yield from (f"json {folder} {key}" for key in json_keys(result))
        yield from (
            f"json finding.{key}" for finding in result.get("findings", ()) for key in finding
        )
        for path in folder.iterdir():
            yield f"file {folder} {path.name}"
            if path.suffix == ".csv":
                yield from (f"column {folder} {path.name} {column}" for column in pd.read_csv(path))


def test_the_public_surface_is_the_promised_one(cli, example_files, saved_hero):
    current = {*library(), *flags(), *stored_files(), *codes(), *outputs(cli)}
    locked = set(LOCKED.read_text().splitlines())
    if os.environ.get("UPDATE_SURFACE"):
        locked |= current
        LOCKED.write_text("\n".join(sorted(locked)) + "\n")
    assert sorted(locked - current) == [], "these were promised"
    assert sorted(current - locked) == [], (
        "these are new: make them private, or add them to surface.txt"
    )
