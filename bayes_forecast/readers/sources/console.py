"""What Megatron-LM, torchtitan, nanochat and nanoGPT print. Metrics get the names their trackers use."""

import math
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from bayes_forecast.readers.names import Wanted, without_colour
from bayes_forecast.readers.plans import plan_in_config
from bayes_forecast.readers.sources.text import TextFile
from bayes_forecast.readers.table import Batch, Plan, Record, Table, collect

_NUMBER = r"[-+]?(?:\d+\.?\d*(?:[eE][-+]?\d+)?|(?i:nan|inf))"
_MEGATRON_FIELD = re.compile(
    rf"\| *(consumed samples|consumed tokens|learning rate|[^|:]*loss(?: value)?):? +({_NUMBER}) *(?=\|)"
)


def _megatron(match: re.Match[str]) -> Record:
    fields = {name: float(value) for name, value in _MEGATRON_FIELD.findall(match["fields"])}
    if match["step"]:
        # Megatron leaves out a loss that is NaN.
        return {"step": float(match["step"]), "lm loss": math.nan} | fields
    suffix = " test" if "test" in match["split"] else " validation"
    return {"step": float(match["at"])} | {
        name.removesuffix(" value") + suffix: value for name, value in fields.items()
    }


def _torchtitan(match: re.Match[str]) -> Record:
    is_validation, step, loss = match.groups()
    name = "loss_metrics/global_avg_loss" if is_validation is None else "validation_metrics/loss"
    return {"step": float(step), name: float(loss)}


def _nanochat(match: re.Match[str]) -> Record:
    if match[1]:  # training steps count from 0, while an evaluation gives the steps done
        return {"step": float(match[1]) + 1, "train/loss": float(match[2])}
    return {"step": float(match[3]), "val/bpb": float(match[4])}


def _nanogpt(match: re.Match[str]) -> Record:
    if match[1]:
        return {"step": float(match[1]), "train/loss": float(match[2]), "val/loss": float(match[3])}
    return {"step": float(match[4]), "batch loss": float(match[5])}


@dataclass(frozen=True)
class Trainer:
    line: re.Pattern[str]
    to_record: Callable[[re.Match[str]], Record]
    settings: dict[str, str]  # patterns for what it prints of the plan


_TRAINERS = (
    Trainer(
        re.compile(r"iteration +(?:(?P<step>\d+)/ *\d+ |(?P<at>\d+)(?P<split>(?: on \w+ set)?) )(?P<fields>\|.*)"),
        _megatron,
        {"total_steps": r"iteration +\d+/ *(\d+) \|", "sequence_length": r" seq_length \.+ (\d+)"},
    ),
    Trainer(
        re.compile(rf"step:(?:(?<=validate step:)())? +(\d+) +loss: +({_NUMBER})"),
        _torchtitan,
        {"total_steps": r"total steps (\d+)", "sequence_length": r"sequence length (\d+)"},
    ),
    Trainer(
        re.compile(rf"step (\d+)/\d+ \([\d.]+%\) \| loss: ({_NUMBER})|Step (\d+) \| Validation bpb: ({_NUMBER})"),
        _nanochat,
        {"total_steps": r"step \d+/(\d+) \(", "total_tokens": r"Total number of training tokens: ([\d,]+)"},
    ),
    Trainer(
        re.compile(rf"step (\d+): train loss ({_NUMBER}), val loss ({_NUMBER})|iter (\d+): loss ({_NUMBER})"),
        _nanogpt,
        {"batch_tokens": r"tokens per iteration will be: ([\d,]+)", "params": r"of parameters: ([\d.]+M)"},
    ),
)


def find_trainer(text: str) -> Trainer | None:
    plain = without_colour(text)
    return next((trainer for trainer in _TRAINERS if trainer.line.search(plain)), None)


def open_console(file: TextFile, trainer: Trainer, wanted: Wanted) -> Table:
    stated: Plan = {}
    table = collect(file.origin, _batches(file, trainer, stated), wanted, unit="line", is_log=True)
    table.stated, table.notes = stated, file.notes
    return table


def _batches(file: TextFile, trainer: Trainer, stated: Plan) -> Iterator[Batch]:
    for first, text in file.blocks():
        if not text.endswith("\n"):  # a number that was cut short still parses
            file.notes.append(file.half_written())
            return
        text = without_colour(text)
        for name, pattern in trainer.settings.items():
            if name not in stated and (found := re.search(pattern, text)):
                stated |= plan_in_config({name: found[1]})
        numbers, records = [], []
        for number, line in enumerate(text.split("\n"), first):
            if match := trainer.line.search(line):
                numbers.append(number)
                records.append(trainer.to_record(match))
        yield numbers, records
