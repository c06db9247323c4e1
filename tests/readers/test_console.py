"""What trainers print."""

import pytest

from bayes_forecast.readers import read_live, read_lives, read_runs
from bayes_forecast.readers.sources import text
from tests.readers.checks import codes, refused
from tests.readers.writers import megatron_line

POINTS = [(250, 4.6553), (500, 4.2688), (1000, 3.9505)]
# What is printed at a step with training loss t and validation loss v, and their names.
TRAINERS = {
    "modded-nanogpt": (
        "step:{s}/1000 train_loss:{t} train_time:50000ms step_avg:200.00ms\n"
        "step:{s}/1000 val_loss:{v} train_time:5ms",
        ["train_loss", "val_loss"],
    ),
    "llm.c": ("s:{s} tel:{v}\ns:{s} trl:{t} lr:0.000600 norm:0.50", ["train_loss", "val_loss"]),
    "llm.c's console": (
        "step {s:4}/1000 | loss {t} (+nanz)| norm 0.5 (+nanz)| lr 6.00e-04 | 300.1 ms | "
        "174 tok/s\nval loss {v}",
        ["loss", "val loss"],
    ),
    "MaxText": (
        "completed step: {s}, seconds: 0.5, Tokens/s/device: 9000.0, total_weights: 4000000, "
        "loss: {t}\n"
        "average loss after step={s}: eval_step_count=10, eval_loss={v}, total_weights=99",
        ["loss", "eval_loss"],
    ),
    "GPT-NeoX": (
        " samples/sec: 100.000 | iteration {s:8}/   40000 | "
        "elapsed time per iteration (ms): 900.0 | lm_loss: {t:E} | "
        "loss scale: 4096.0 | number of nan iterations:   0 |\n"
        " validation results at iteration {s} | lm_loss value: {v:E} | "
        "lm_loss_ppl value: 1.5E+01 | ",
        ["lm_loss", "lm_loss validation"],
    ),
    "OLMo": (
        "2026-03-01 10:00:00 INFO [step={s}/1000,epoch=0]\n    train/CrossEntropyLoss={t}\n"
        "    eval/c4/loss={v}",
        ["train/CrossEntropyLoss", "eval/c4/loss"],
    ),
    "logfmt": (
        "INFO split=train global_step={s} loss={t}\nINFO split=val global_step={s} loss={v}",
        ["loss", "loss val"],
    ),
    "dicts": (
        "{{'loss': {t}, 'step': {s}}}\n{{'eval_loss': {v}, 'step': {s}}}",
        ["loss", "eval_loss"],
    ),
    "prose": ("Epoch 1, Step {s:,}, Loss: {t}, Val Loss: {v}, took 12 ms", ["Loss", "Val Loss"]),
    "numbered sets": (
        "iter={s} val_loss_0={t}\niter={s} val_loss_1={v}",
        ["val_loss_0", "val_loss_1"],
    ),
}


def printed(template):
    return "".join(
        template.format(s=step, t=loss, v=round(loss + 0.01, 4)) + "\n" for step, loss in POINTS
    )


@pytest.mark.parametrize("trainer", TRAINERS)
def test_training_and_validation_losses_come_apart(saved, trainer):
    template, (train, validation) = TRAINERS[trainer]
    logs = read_lives(saved("Starting up, with step size 3\n" + printed(template)), metric="*")
    found = {name.lower(): log.rows[["step", "loss"]].values.tolist() for name, log in logs.items()}
    assert found == {
        train.lower(): [[step, loss] for step, loss in POINTS],
        validation.lower(): [[step, round(loss + 0.01, 4)] for step, loss in POINTS],
    }


def test_megatrons_validation_sets_stay_apart(saved):
    lines = [
        f" validation{name} loss at iteration 100{split} | lm loss value: {loss:E} | "
        "lm loss PPL: 3.3E+01 | \n"
        for name, split, loss in [
            ("-web", "", 3.5),
            ("-code", "", 1.8),
            ("-web", " on test set", 3.6),
        ]
    ]
    logs = read_lives(saved(megatron_line(100, 256) + "".join(lines)), metric="*")
    assert {name: log.rows.loss.item() for name, log in logs.items()} == {
        "lm loss": 9,
        "lm loss validation-web": 3.5,
        "lm loss validation-code": 1.8,
        "lm loss test-web": 3.6,
    }


@pytest.mark.parametrize(
    ("start", "line", "plan"),
    [
        (
            "Parameter counts:\nwte       : 16,777,216\ntotal     : 58,720,256\n"
            "Total number of training tokens: 524,288,000",
            "Step {s:05} | Validation bpb: {v}\nstep 00001/01000 (0.10%) | lrm: 1.00 | loss: {t}",
            {"params": 58_720_256, "total_tokens": 524_288_000, "batch_tokens": 524_288},
        ),
        (
            "INFO - Model llama3 size: 8,030,261,248 total parameters\n"
            "INFO - Trainer is initialized with 65536 tokens "
            "per DP rank, 524288 tokens per train step, maximum context length 8192, "
            "total steps 2000 (warmup 20)",
            "INFO - \x1b[31mstep: {s}  \x1b[32mloss:  {t}",
            {
                "params": 8_030_261_248,
                "total_tokens": 2**20 * 1000,
                "batch_tokens": 2**19,
                "warmup_tokens": 2**20 * 10,
            },
        ),
        (
            "Trainer is initialized with local batch size 1, global batch size 8, "
            "sequence length 2048\n"
            "Total parameter count: dense 1, sparse 2, active 1,000,000,000\n"
            "size: 8,000,000,000 total parameters",
            "step: {s}  loss:  {t}",
            {"params": 1e9, "total_params": 8e9, "batch_tokens": 16384},
        ),
        (
            "number parameters: 1.104 billion",
            "completed step: {s}, total_weights: 4000000, loss: {t}",
            {"params": 1.104e9, "batch_tokens": 4e6},
        ),
    ],
)
def test_sizes_and_batches_that_are_printed_are_taken(saved, start, line, plan):
    runs = next(iter(read_runs(saved(f"{start}\n{printed(line)}"), metric="*").values()))
    assert runs.plans.select_dtypes(float).iloc[0].dropna().to_dict() == plan


def launch(params, batch, steps, level=4.0):
    lines = [f"tokens per iteration will be: {batch:,}", f"number of parameters: {params:.2f}M"]
    return "\n".join(
        [*lines, *(f"step {step}: train loss {level}, val loss {level}" for step in steps), ""]
    )


@pytest.mark.parametrize(
    ("launches", "tokens"),
    [
        (
            [launch(30, 65_536, [0, 250, 500], 6.0), launch(124, 1000, [0, 250, 500])],
            [250e3, 500e3],
        ),
        ([launch(30, 65_536, [100, 200], 6.0), launch(124, 1000, [250, 500])], [250e3, 500e3]),
        ([launch(124, 1000, [0, 250, 500]), launch(30, 65_536, [])], [250e3, 500e3]),
        ([launch(124, 1000, [0, 250]), launch(124, 2000, [250, 500])], [250e3, 750e3]),
    ],
)
def test_points_and_settings_come_from_the_same_launch(saved, launches, tokens):
    runs = read_runs(saved("".join(launches)), metric="val/loss")["val/loss"]
    assert runs.plans.params.tolist() == [124e6]
    assert runs.checkpoints[["tokens", "loss"]].values.tolist() == [[count, 4] for count in tokens]


def test_a_printed_time_is_taken(saved):
    log = read_live(saved("[titan] 2026-03-01 12:00:00,500 - root - INFO - step: 1  loss: 4.0\n"))
    assert log.rows.time.tolist() == [1772366400.5]


def test_a_whole_last_line_needs_no_line_break(saved):
    log = read_live(saved(printed(TRAINERS["modded-nanogpt"][0]).rstrip()), metric="val_loss")
    assert (len(log.rows), "half_written" in codes(log)) == (3, False)


@pytest.mark.parametrize(
    ("content", "code", "remedy"),
    [
        (
            printed("{{'loss': {t}, 'grad_norm': 0.5, 'epoch': 0.{s}}}"),
            "no_steps",
            "trainer_state.json",
        ),
        (printed("loss: {t}, lr: 0.1"), "no_steps", "CSV"),
        ("Dear all, the loss looks fine\nso we carry on.\n", "unknown_format", "CSV"),
    ],
)
def test_text_that_cannot_be_read_is_called_what_it_is(saved, content, code, remedy):
    with refused(code, remedy):
        read_live(saved(content))


def test_a_remark_in_a_table_does_not_make_it_a_console_log(saved):
    log = read_live(saved("step,loss,note\n1,4,\n2,3,resumed at step 1 with loss 9.9\n"))
    assert log.rows.loss.tolist() == [4, 3]


@pytest.mark.parametrize("trainer", ["modded-nanogpt", "llm.c", "MaxText", "logfmt"])
def test_a_long_log_is_read_the_same_in_blocks_of_any_length(saved, monkeypatch, trainer):
    template, (training, _) = TRAINERS[trainer]
    losses = {step: round(3 + 9 / step, 4) for step in range(1, 400)}
    lines = [template.format(s=step, t=loss, v=loss) for step, loss in losses.items()]
    path = saved("\nsaved a checkpoint \u2713\n".join([*lines, *lines[300:302], ""]))
    expected = [[step, losses[step]] for step in range(1, 303)]
    assert points(path, training) == expected
    monkeypatch.setattr(text, "BLOCK_LENGTH", 2**12)
    assert points(path, training) == expected


def points(path, metric):
    return read_live(path, metric=metric).rows[["step", "loss"]].values.tolist()


@pytest.mark.parametrize(
    "template",
    [
        "Epoch 1 | iter {i} step {s} | loss train: 9.0 | iter time: 12 ms\niter {i}: val loss {v}",
        "step 7 global_step {s} val loss {v}",
        "iter {s} | val loss {v} | step: 120ms",
        "[batch={s}/1000]:\n\t Train loss: 9.0\n[Eval batch=10/10] Eval on lm data:\n"
        "\t val loss: {v}",
        "[step={s}/1000]\n[eval=lm,step=10/10]\n    val loss={v}",
        "Evaluating at step {s}/1000\nval loss: {v}",
        "step: {k}k | val loss: {v}",
    ],
)
def test_the_optimizers_step_is_told_from_other_counters(saved, template):
    content = "".join(
        template.format(s=step, i=8 * step, k=step / 1000, v=loss) + "\n" for step, loss in POINTS
    )
    assert points(saved(content), "val loss") == list(map(list, POINTS))


@pytest.mark.parametrize(
    ("template", "names"),
    [
        ("step={s} loss={t} split=train\nstep={s} loss={v} split=val", ["loss", "loss val"]),
        (
            "step={s} dataset=c4 val_loss={t}\nstep={s} dataset=code val_loss={v}",
            ["val_loss c4", "val_loss code"],
        ),
    ],
)
def test_a_set_that_is_named_beside_a_loss_is_a_metric_of_its_own(saved, template, names):
    logs = read_lives(saved(printed(template)), metric="*")
    assert {name: log.rows.loss.iloc[0] for name, log in logs.items()} == dict(
        zip(names, [4.6553, 4.6653], strict=True)
    )


@pytest.mark.parametrize(
    ("header", "line"),
    [("", "Epoch {}/2, Step {}/200, Loss: 3.25\n"), ("epoch,step,loss\n", "{},{},3.25\n")],
)
def test_steps_that_begin_again_in_each_epoch_are_not_a_rollback(saved, header, line):
    def log(*places):
        return saved(header + "".join(line.format(*place) for place in places))

    with refused("steps_by_epoch"):
        read_live(log((1, 100), (1, 200), (2, 100), (2, 200)))
    rolled_back = log((1, 100), (1, 200), (2, 300), (1, 100), (1, 200))
    assert read_live(rolled_back).rows.step.tolist() == [100, 200]


def test_a_loss_above_every_step_is_mentioned(saved):
    log = read_live(
        saved(printed("validation loss: {v}\nstep {s} | loss: {t}")), metric="validation loss"
    )
    assert (len(log.rows), codes(log)) == (2, ["unplaced_points"])


@pytest.mark.parametrize(
    ("start", "plan"),
    [
        ("Total params: 124M\nEmbedding total params: 38M", {"params": 124e6}),
        ("total params: 1.1G", {"params": 1.1e9}),
        ("Total number of parameters in billions: 1.31", {"params": 1.31e9}),
        ("total params: 1.31\ntotal_batch_size: 512", {}),
        ("total_batch_size: 524288", {"batch_tokens": 524288}),
    ],
)
def test_a_printed_count_is_taken_only_for_what_it_is(saved, start, plan):
    runs = read_runs(saved(f"{start}\n" + printed("step={s} loss={t}")))["loss"]
    assert runs.plans.select_dtypes(float).iloc[0].dropna().to_dict() == plan


def logged(saved, template, **keywords):
    """The rows of a log with this line at each step s, loss t and count of tokens n."""
    lines = [template.format(s=s, t=t, v=t + 1, n=s * 4000, old=s - 200) for s, t in POINTS]
    return read_live(saved("\n".join([*lines, ""]), "hero.log"), **keywords).rows


def points_of(rows):
    return list(zip(rows["step"], rows["loss"], strict=True))


@pytest.mark.parametrize(
    ("template", "metric"),
    [
        ("step {s} | train: loss {t} acc 0.4 | val: loss {v} acc 0.3", "loss"),
        ("step {s} | train: loss {v} acc 0.4 | val: loss {t} acc 0.3", "loss val"),
        ("step {s} | loss {t} | aux: loss 0.01", "loss"),
        ("step {s} loss {v}\nDeleting the checkpoint of step {old}\nval loss {t}", "val loss"),
        ("step {s}: {{'loss': np.float32({t}), 'lr': 0.0003}}", None),
        ("step {s}: {{'loss': Array({t}, dtype=float32)}}", None),
        ("step {s} loss tensor([{t}], device='cuda:0')", None),
        ("step {s:_} loss {t} tokens {n:_}", None),
    ],
)
def test_a_loss_keeps_its_own_value_and_step(saved, template, metric):
    assert points_of(logged(saved, template, metric=metric)) == POINTS


def test_a_name_given_twice_on_a_line_is_counted(saved):
    lines = [f"step {step} loss {loss} | loss 0.01\n" for step, loss in POINTS]
    runs = read_runs(saved("".join(lines), "run.log"))["loss"]
    assert points_of(runs.checkpoints) == POINTS
    assert runs.account == {"kept": 3, "unread_lines": 3}


def test_a_list_of_counters_is_not_a_step(saved):
    with refused("no_steps"):
        logged(saved, "LOG step: [0, {s}] loss: {t}")


@pytest.mark.parametrize(
    "template",
    [
        "[step={s}/1000]\n    train/CrossEntropyLoss={t}\n    throughput/total_tokens={n:,}",
        "step: {s}\ntokens seen: {n}\nloss: {t}",
        "step {s} | loss {t} | total_tokens={n}",
        "Iter {s}: Train loss {t}, Tokens/sec 3000.1, Trained Tokens {n}",
        "Step: {s} | Loss: {t} | Tokens/s: 100K | Tokens: {s}K/1M",
    ],
)
def test_a_printed_count_of_tokens_is_kept(saved, template):
    per_step = 4000 if "{n" in template else 1000
    assert logged(saved, template)["tokens"].tolist() == [step * per_step for step, _ in POINTS]


def test_a_total_that_never_changes_is_no_count(saved):
    assert logged(saved, "Total tokens: 10B\nstep {s} loss {t}")["tokens"].isna().all()


def test_a_split_in_a_printed_dict_is_another_series(saved):
    template = "{{'step': {s}, 'loss': {v}, 'split': 'train'}}\n"
    template += "{{'step': {s}, 'loss': {t}, 'split': 'val'}}"
    assert points_of(logged(saved, template, metric="loss val")) == POINTS


def test_a_loss_spelt_infinity_is_a_failure(saved):
    rows = read_live(saved("step 1 loss 4.0\nstep 2 loss Infinity\n", "hero.log")).rows
    assert rows["logged"].tolist() == [True, True]
    assert not rows["loss"].iloc[1] < 100


@pytest.mark.parametrize("count", [" | tokens (B): ", " | tokens [B] ", "\ntokens seen (B): "])
def test_a_unit_beside_the_name_of_tokens_scales_them(saved, count):
    text = f"step 100 | loss 4.0{count}1.5\nstep 200 | loss 3.5{count}3.0\n"
    assert read_live(saved(text)).rows.tokens.tolist() == [1.5e9, 3e9]


def test_an_evaluation_that_calls_its_iteration_a_step_is_placed_by_the_step(saved):
    text = "".join(
        f"iter {8 * step} step {step}: loss 3.9, iter time: 300.12ms (optimizer.step)\n"
        f"Validating ...\nstep {8 * step}: val loss {4 - step / 1000}, val time: 1000.00ms\n"
        for step in (100, 200, 800)
    )
    assert read_live(saved(text), metric="val loss").rows.step.tolist() == [100, 200, 800]
