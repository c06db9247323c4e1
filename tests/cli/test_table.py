"""The table of commands, and how much a command says."""

import re

import pytest

from bayes_forecast.cli.commands import COMMANDS, Stage


def test_help_lists_each_command_under_its_stage(cli):
    status, out, _ = cli("--help")
    assert status == 0
    sections = dict(re.findall(r"^(\w[\w ]+):\n((?:  .*\n)+)", out, re.MULTILINE))
    assert list(sections)[:4] == [stage.value for stage in Stage]
    for command in COMMANDS.values():
        assert f"  {command.name} " in sections[command.stage.value]


@pytest.mark.parametrize("name", COMMANDS)
def test_each_commands_help_has_all_of_its_flags(cli, name):
    status, out, _ = cli(name, "--help")
    assert status == 0
    assert all(flag.name in out for flag in COMMANDS[name].flags if flag.name.startswith("--"))


def test_passed_checks_take_one_line_and_only_the_forecast_has_it(
    cli, marin_folder, marin_forecast
):
    passed = [finding.text for finding in marin_forecast.findings if finding.level == "ok"]
    forecast = cli("forecast", marin_folder)[1]
    target = cli("target", marin_folder, "--loss", 2.05)[1]
    assert len(passed) > 1
    assert ["sampler" in line for line in forecast.splitlines()].count(True) == 1
    assert "sampler" not in target
    assert not any(text in " ".join(forecast.split()) for text in passed)
