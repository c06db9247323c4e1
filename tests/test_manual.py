"""What the manual shows keeps working: the names of today's, and those of the last release's."""

import ast
import inspect
import json
import re
import tomllib
from pathlib import Path

import pandas as pd
import pytest

import bayes_forecast as bf
from bayes_forecast.cli.main import build_parser

ROOT = Path(__file__).parent.parent
RELEASED = tomllib.loads((ROOT / "tests/fixtures/manual/dc571c7/shown.toml").read_text())
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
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


def missing(shown, present):
    return [name for name in shown if name not in present]


def has_attribute(kind, name):
    return hasattr(kind, name) or name in inspect.signature(kind).parameters


@pytest.fixture(scope="module")
def flags():
    commands = build_parser()._subparsers._group_actions[0].choices
    return {name: set(parser._option_string_actions) for name, parser in commands.items()}


@pytest.mark.parametrize("name", sorted({*RELEASED["positional"], *RELEASED["keywords"]}))
def test_a_function_takes_the_arguments_that_it_took(name):
    parameters = inspect.signature(getattr(bf, name)).parameters
    in_order = [key for key, each in parameters.items() if each.kind is each.POSITIONAL_OR_KEYWORD]
    positional = RELEASED["positional"].get(name, [])
    assert in_order[: len(positional)] == positional
    taken = set(parameters)
    passes_on = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
    if passes_on and name.endswith("_metrics"):
        taken |= set(inspect.signature(getattr(bf, name.removesuffix("_metrics"))).parameters)
    assert missing(RELEASED["keywords"].get(name, []), taken) == []


@pytest.mark.parametrize("name", RELEASED["attributes"])
def test_a_class_has_the_attributes_that_were_shown(name):
    kind = getattr(bf, name)
    assert [each for each in RELEASED["attributes"][name] if not has_attribute(kind, each)] == []


@pytest.mark.parametrize("command", RELEASED["flags"])
def test_a_command_has_the_flags_that_were_shown(command, flags):
    assert missing(RELEASED["flags"][command], flags[command]) == []


def test_the_codes_that_were_shown_are_still_in_use():
    words = set()
    for path in Path(bf.__file__).parent.rglob("*.py"):
        nodes = ast.walk(ast.parse(path.read_bytes()))
        words |= {node.value for node in nodes if isinstance(node, ast.Constant)}
    assert missing(RELEASED["codes"], words) == []


def test_the_commands_write_the_files_columns_and_keys_that_were_shown(
    cli, saved_hero, remembered_fits
):
    lost = []
    for line in COMMANDS:
        words = line.split()
        folder = words[-1].split("/")[0]
        status, out, err = cli(*words, "--json")
        assert status == 0, err
        written = [path.name for path in Path(folder).iterdir()]
        names = missing(RELEASED["json"][folder], json.loads(out))
        names += missing(RELEASED["files"].get(folder, []), written)
        for name in written:
            if f"{folder}/{name}" in RELEASED["columns"]:
                table = pd.read_csv(f"{folder}/{name}")
                names += missing(RELEASED["columns"][f"{folder}/{name}"], table.columns)
        lost += [f"{folder}: {name}" for name in names]
    assert lost == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_names_in_todays_manual_exist(page):
    text = page.read_text()
    assert missing(re.findall(r"\bbf\.([a-zA-Z]\w*)", text), bf.__all__) == []
    lost = []
    for kind, name in re.findall(r"`([A-Z]\w+)\.(\w+)", text):
        if kind in bf.__all__ and not has_attribute(getattr(bf, kind), name):
            lost.append(f"{kind}.{name}")
    assert lost == []
