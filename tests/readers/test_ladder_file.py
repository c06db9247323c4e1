import pytest

from bayes_forecast.readers import read_ladder, read_live, read_plan
from tests.readers.checks import counted, note, refused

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
    assert ladder.plans.loc["1.3B"].tolist()[:9] == [
        1.3e9,
        11e9,
        1e9,
        5e18,
        4e6,
        10e6,
        0,
        0.2,
        "wsd",
    ]
    assert ladder.plans.total_tokens["small"] == 400e6


def test_the_hero_has_a_plan_and_a_live_log_but_no_defaults(ladder_file):
    path = ladder_file()
    for hero in (read_ladder(path).hero, read_plan(path)):
        assert hero.plans.loc["hero", ["params", "total_tokens", "schedule"]].tolist() == [
            23e9,
            40e9,
            "",
        ]
    assert read_live(path).rows[["run", "tokens"]].values.tolist() == [
        ["hero", t] for t in (4e9, 8e9, 16e9)
    ]


def test_the_hero_may_be_a_plan_file(ladder_file, saved):
    saved("run,params\na,7B\nb,13B\n", "plan.csv")
    path = ladder_file(FORMAT_1[FORMAT_1.index("[hero]") :], '[hero]\nplan_file = "plan.csv"')
    assert read_ladder(path).hero.plans.params.tolist() == [7e9, 13e9]


def test_a_misspelt_name_does_not_take_another_runs_curve(saved):
    saved("run,params,tokens,loss\na,1B,20B,3\n")
    path = saved(
        '[defaults]\nsource = "runs.csv"\n[[runs]]\nname = "a"\n[[runs]]\nname = "b"', "ladder.toml"
    )
    with refused("unknown_run", "run 'b'"):
        read_ladder(path)


def test_a_launch_that_logged_nothing_is_reported(ladder_file, saved):
    saved("", "logs/small-11.csv")
    ladder = read_ladder(ladder_file())
    assert len(ladder.checkpoints) == 5
    assert "small-11.csv" in note(ladder, "skipped_source")


def test_batch_tokens_overrule_a_wrong_logged_count(ladder_file, saved):
    saved("step,tokens,val_loss\n200,400M,3.8\n400,800M,3.6\n", "logs/small-10.csv")
    ladder = read_ladder(ladder_file())
    assert ladder.checkpoints.tokens.iloc[-1] == 400e6
    assert counted(ladder, "tokens_overruled") == 3


def test_columns_extras_and_phases(saved):
    saved("n,val\n50,4\n100,3.5\n", "a.csv")
    saved("it,val\n50,4\n150,3.2\n", "b.csv")
    path = saved(
        """
        columns = {step = "n", loss = "val"}
        [defaults]
        params = "1B"
        batch_tokens = "1M"
        schedule = "constant"
        extra = {recipe = "adamw", depth = 12}
        [[runs]]
        name = "a"
        source = "a.csv"
        total_steps = 100
        warmup_steps = 0.1
        [[runs]]
        name = "b"
        source = "b.csv"
        columns = {step = "it"}
        extra = {recipe = "muon"}
        forked_from = "a"
        fork_tokens = "100M"
        [[runs.phases]]
        kind = "decay"
        until = "150M"
        lr = 0
        """,
        "ladder.toml",
    )
    ladder = read_ladder(path)
    assert ladder.plans[["recipe", "depth", "total_tokens"]].values.tolist() == [
        ["adamw", 12, 1e8],
        ["muon", 12, 1.5e8],
    ]
    assert ladder.plans.warmup_tokens["a"] == 1e7
    assert ladder.checkpoints.loss.tolist() == [4, 3.5, 3.2]
    assert counted(ladder, "before_fork") == 1


@pytest.mark.parametrize(
    ("old", "new", "code", "place"),
    [
        ("format = 1", "format = 2\nnew_key = 1", "newer_format", "format 2"),
        ("params =", "parms =", "unknown_key", "'params'"),
        ("[defaults]", "[default]", "unknown_key", "'defaults'"),
        ('"61M"', "61M", "bad_ladder_file", "line 16"),
        ('"61M"', "-61", "bad_ladder_file", "run 'small', key 'params'"),
        ('"61M"', '"FILL IN"', "unfilled_draft", "params in run 'small'"),
        ('"wsd"', '"steps"', "bad_ladder_file", "key 'defaults.schedule'"),
        ('"1.3B"', '"small"', "bad_ladder_file", "'small'"),
        ('"second"', '"third"', "unknown_run", "first, second"),
        ('select = "second"', "", "several_runs", "first, second"),
        ("from_step = 100", "from_step = 0", "bad_ladder_file", "batch_tokens"),
        (
            "total_steps = 400",
            "total_steps = 400\ntotal_tokens = 1",
            "bad_ladder_file",
            "total_steps",
        ),
        ("total_steps = 400", "total_steps = 300", "past_the_end", "small-10.csv, row 3"),
        ("total_steps = 400", "", "missing_column", "total_tokens"),
        ('source = "logs/small-*.csv"', "", "bad_ladder_file", "run 'small'"),
        ("small-*", "tiny-*", "missing_file", "tiny-*.csv"),
        ('"it"', '"iter"', "missing_column", "'iter'"),
        ('step_key = "it"', 'columns = {it = "step"}', "unknown_column", "'it'"),
        ('step_key = "it"', "extra = {params = 1}", "bad_ladder_file", "params"),
    ],
)
def test_mistakes(ladder_file, old, new, code, place):
    with refused(code, place):
        read_ladder(ladder_file(old, new))
