"""Plans as users write them, through the command line and the saved fit."""

import json

import numpy as np
import pandas as pd
import pytest

import bayes_forecast as bf
from tests.ladders import simulated_ladder
from tests.plans.test_terms import repeated_loss

PHASES = """
[[hero.phases]]
kind = "warmup"
steps = 2000

[[hero.phases]]
kind = "decay"
shape = "cosine"
lr = 0.1
horizon = "160B"
until_step = 80000

[[hero.phases]]
kind = "decay"
tokens = "20B"
mix = "maths"
mix_effect = "-3%..0%"
"""


def codes(printed):
    answer = json.loads(printed)
    return {each["code"] for each in (*answer["notes"], *answer["findings"])}


def test_ladder_toml_has_phases_for_the_hero_and_forks_for_rungs(tmp_path):
    table, runs = simulated_ladder(), []
    for name, rows in table.groupby("run"):
        rows[["tokens", "loss"]].to_csv(tmp_path / f"{name}.csv", index=False)
        sizes = f"params = {rows['params'].iloc[0]}\ntotal_tokens = {rows['total_tokens'].iloc[0]}"
        runs.append(f'[[runs]]\nname = "{name}"\nsource = "{name}.csv"\n{sizes}\n')
    table.query("run == '50M-20x' and tokens < 6.1e8")[["tokens", "loss"]].to_csv(
        tmp_path / "fork.csv", index=False
    )
    runs.append(
        '[[runs]]\nname = "fork"\nsource = "fork.csv"\n'
        'forked_from = "50M-20x"\nfork_tokens = "500M"\n'
    )
    runs.append('[[runs.phases]]\nkind = "decay"\ntokens = "100M"\n')
    hero = '[hero]\nparams = "5B"\nbatch_tokens = "1M"\n' + PHASES
    (tmp_path / "ladder.toml").write_text(
        "\n".join(['[defaults]\nschedule = "constant"\n', *runs, hero])
    )

    ladder = bf.read_ladder(tmp_path / "ladder.toml")
    assert list(ladder.plans.loc["fork", ["params", "total_tokens"]]) == [5e7, 6e8]
    assert list(ladder.select(["fork"]).checkpoints["tokens"]) == pytest.approx([5.5e8, 6e8])
    np.testing.assert_allclose(
        ladder.rate("fork").at(np.array([0.8, 11 / 12, 1])), [1, 0.5, 0], atol=1e-6
    )

    planned = bf.forecast(bf.fit(ladder)).hero
    assert planned.plans.at["hero", "total_tokens"] == 1e11
    np.testing.assert_allclose(
        planned.rate("hero").at(np.array([0.8, 0.9, 1])), [0.556, 0.278, 0], atol=0.005
    )


def test_terms_and_phases_go_through_the_saved_fit(tmp_path, cli):
    parts = [simulated_ladder(checkpoints=5).assign(epochs=epochs) for epochs in (1, 8, 30)]
    table = pd.concat(parts, ignore_index=True)
    table["run"] += "-" + table["epochs"].astype(str)
    table["loss"] = repeated_loss(
        table["params"], table["tokens"], table["total_tokens"] / table["epochs"]
    )
    table.to_csv(tmp_path / "ladder.csv", index=False)
    phases = "warmup until=1%; stable until=80%; stable mix=maths mix_effect=-3%..0%"
    plan = ["--params", "5B", "--total-tokens", "100B", "--epochs", "16", "--phases", phases]
    status, printed, errors = cli(
        "forecast", tmp_path / "ladder.csv", *plan, "--out", tmp_path / "hero", "--json"
    )
    assert status == 0, errors
    assert {"repeats_learnt", "mix_stated"} <= codes(printed)
    issued = pd.read_csv(tmp_path / "hero" / "forecast.csv")
    assert (
        issued["lower_90"].iloc[-1]
        < 0.985 * repeated_loss(5e9, 1e11, 1e11 / 16)
        < issued["upper_90"].iloc[-1]
    )

    fit = bf.load(tmp_path / "hero")
    assert {"repeat_limit", "overfit"} <= set(fit.posterior)
    columns = ["median", "upper_90", "cooled_median"]
    np.testing.assert_allclose(bf.forecast(fit).table[columns], issued[columns], rtol=1e-4)


def test_a_sweep_is_forecast_from_its_tuned_runs(tmp_path, cli):
    tuned = simulated_ladder(checkpoints=1, noise=0)
    settings = {1e-3: 1.03, 2e-3: 1.0, 4e-3: 1.03, 8e-3: 1.04}
    sweep = [
        tuned.assign(run=tuned["run"] + f"-{lr}", peak_lr=lr, loss=tuned["loss"] * k)
        for lr, k in settings.items()
    ]
    pd.concat(sweep).to_csv(tmp_path / "sweep.csv", index=False)
    words = ["--params", "1.35B", "--total-tokens", "27B", "--out", tmp_path / "out", "--json"]
    status, printed, errors = cli("forecast", tmp_path / "sweep.csv", *words)
    assert status == 0, errors
    assert "best_of_sweep" in codes(printed)
    median = json.loads(printed)["final"][0]["median"]
    assert median == pytest.approx(tuned["loss"].iloc[-1], rel=0.005)
