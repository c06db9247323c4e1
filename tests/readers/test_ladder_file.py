import re

import pytest

from bayes_forecast.errors import InputError
from bayes_forecast.readers import read_ladder, read_live, read_plan

# A file of format 1, which every later release must open. Add to it; do not change it.
FORMAT_1 = """\
format = 1
metric = "val_loss"
perplexity = false

[defaults]
schedule = "wsd"
decay_fraction = 0.2
final_lr_fraction = 0
warmup_steps = 10
batch_tokens = "1M"
total_steps = 400

[[runs]]
name = "small"
source = "logs/small-*.csv"
params = "61M"

[[runs]]
name = "1.3B"
source = ["logs/large.csv"]
select = "second"
metric = "eval/loss"
step_key = "it"
first_step = 0
params = 1.3e9
total_params = "11 B"
total_flops = 5e18
total_tokens = "1B"
batch_tokens = [{from_step = 0, tokens = "1M"}, {from_step = 100, tokens = "4M"}]

[hero]
params = "23B"
total_steps = 1000
batch_tokens = "40M"
source = ["logs/small-9.csv", "logs/small-10.csv"]
"""


@pytest.fixture
def ladder_file(saved):
    saved("step,val_loss\n100,4\n200,9\n", "logs/small-9.csv")
    saved("step,val_loss\n200,3.8\n400,3.6\n", "logs/small-10.csv")
    saved("run,it,eval/loss\nfirst,99,5\nsecond,99,3.5\nsecond,199,3.1\n", "logs/large.csv")
    return lambda old="", new="": saved(FORMAT_1.replace(old, new, 1), "ladder.toml")


def test_format_1(ladder_file):
    ladder = read_ladder(ladder_file())
    assert ladder.metric == "val_loss"
    assert ladder.checkpoints[["run", "tokens", "loss"]].values.tolist() == [
        ["1.3B", 100e6, 3.5],
        ["1.3B", 500e6, 3.1],
        ["small", 100e6, 4],
        ["small", 200e6, 3.8],
        ["small", 400e6, 3.6],
    ]
    assert ladder.plans.loc["1.3B"].tolist()[:9] == [1.3e9, 11e9, 1e9, 5e18, 4e6, 10e6, 0, 0.2, "wsd"]
    assert ladder.plans.total_tokens["small"] == 400e6


def test_the_hero_has_a_plan_and_a_live_log_but_no_defaults(ladder_file):
    path = ladder_file()
    for hero in (read_ladder(path).hero, read_plan(path)):
        assert hero.plans.loc["hero", ["params", "total_tokens", "schedule"]].tolist() == [23e9, 40e9, ""]
    assert read_live(path).rows[["run", "tokens"]].values.tolist() == [["hero", t] for t in (4e9, 8e9, 16e9)]


def test_the_hero_may_be_a_plan_file(ladder_file, saved):
    saved("run,params\na,7B\nb,13B\n", "plan.csv")
    path = ladder_file(FORMAT_1[FORMAT_1.index("[hero]") :], '[hero]\nplan_file = "plan.csv"')
    assert read_ladder(path).hero.plans.params.tolist() == [7e9, 13e9]


def test_a_misspelt_name_does_not_take_another_runs_curve(saved):
    saved("run,params,tokens,loss\na,1B,20B,3\n")
    path = saved('[defaults]\nsource = "runs.csv"\n[[runs]]\nname = "a"\n[[runs]]\nname = "b"', "ladder.toml")
    with pytest.raises(InputError, match=r"run 'b': .* has no run of that name"):
        read_ladder(path)


def test_a_launch_that_logged_nothing_is_reported(ladder_file, saved):
    saved("", "logs/small-11.csv")
    ladder = read_ladder(ladder_file())
    assert len(ladder.checkpoints) == 5
    assert "small-11.csv is empty" in " ".join(ladder.notes)


def test_batch_tokens_overrule_a_wrong_logged_count(ladder_file, saved):
    saved("step,tokens,val_loss\n200,400M,3.8\n400,800M,3.6\n", "logs/small-10.csv")
    ladder = read_ladder(ladder_file())
    assert ladder.checkpoints.tokens.iloc[-1] == 400e6
    assert "whose logged token count disagrees" in " ".join(ladder.notes)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("format = 1", "format = 2\nnew_key = 1", "has format 2, and this release reads up to 1"),
        ("params =", "parms =", "run 'small', key 'parms': there is no such key here. Did you mean 'params'?"),
        ("[defaults]", "[default]", "key 'default': there is no such key here. Did you mean 'defaults'?"),
        ('"61M"', "61M", "is not valid TOML"),
        ('"61M"', "-61", "run 'small', key 'params': -61 cannot be a run's params"),
        ('"61M"', '"FILL IN"', "still says \"FILL IN\" for params in run 'small'"),
        ('"wsd"', '"steps"', "key 'defaults.schedule': 'steps' is not a schedule"),
        ('"1.3B"', '"small"', "has two runs named 'small'"),
        ('"second"', '"third"', "has no run 'third'. Its runs are: first, second"),
        ('select = "second"', "", "holds several runs (first, second). Say which with `select`"),
        ("from_step = 100", "from_step = 0", "must start at from_step = 0 and be in order"),
        ("total_steps = 400", "total_steps = 400\ntotal_tokens = 1", "give total_tokens or total_steps, not both"),
        ("total_steps = 400", "total_steps = 300", "small-10.csv, row 3, column 'tokens': run 'small' is at 400,"),
        ("total_steps = 400", "", "run 'small' has no `total_tokens`"),
        ('source = "logs/small-*.csv"', "", "run 'small' has no `source`"),
        ("small-*", "tiny-*", "tiny-*.csv: No such file"),
        ('"it"', '"iter"', "has no 'iter'"),
    ],
)
def test_mistakes(ladder_file, old, new, message):
    with pytest.raises(InputError, match=re.escape(message)):
        read_ladder(ladder_file(old, new))
