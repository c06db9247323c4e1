"""Where a printed line has what: a step, and `name: value`, `name=value` or `name value` pairs."""

import re
from dataclasses import dataclass, field

from bayes_forecast.readers.names import (
    fold,
    is_accuracy,
    is_loss,
    is_perplexity,
    names_evaluation,
    names_training,
    role_of,
)
from bayes_forecast.readers.wanted import Wanted

# These lead the name of a field that is not a column of the table.
COUNTER = "#counter "
SETTING = "#setting "
TOKENS_APART = "#tokens apart "  # a running count on a line without a metric

WHOLE = r"(?:\d{1,3}(?:[,_]\d{3})+(?!\d)|\d++)"
_NUMBER = rf"[-+]?(?:(?:{WHOLE}(?:\.\d*)?|\.\d+)(?:[eE][-+]?\d+)?|(?i:nan|inf|infinity)\b)"
_WORD = r"(?!(?i:nan|inf|infinity)\b)[A-Za-z_][\w/.@()-]*+"
_COUNTER_NAME = (
    r"(?<![\w/])(?<!per )(?P<name>(?:(?:global|trainer|train|optimizer|current)[_/]?|global )*"
    r"(?:step|(?<![a-z] )steps(?=['\"]? *[:=])|iter(?:ation|_num)?|(?:num_)?updates?"
    r"|batch(?==\d+/)|s(?=:\d+ (?:t[er]l|eval):)))\b"
)
_STEP = re.compile(
    rf"{_COUNTER_NAME}['\"]? *[:=#]? *(?:\[(?!\d+, ))?"
    rf"(?P<step>\d+(?:\.\d+)?(?:k|e\+?\d{{1,2}})\b|{WHOLE}(?!\.\d*[1-9]|[a-z]| ms\b))"
    rf"(?: *(?:/|of) *(?P<total>\d+(?:\.\d+)?k\b|{WHOLE}))?",
    re.I,
)
_UNREAD_STEP = re.compile(rf"{_COUNTER_NAME}['\"]? *[:=]", re.I)
# Of several counters, the first of these that fits counts the optimizer's steps.
_COUNTER_KINDS = ("global|optimizer|num", "step", "")
_EVALUATING = re.compile(r"\b(?:e?val|validat)(?!.*\b(?:at|after)\b)", re.I)
_ABOUT_AN_OLD_CHECKPOINT = re.compile(r"\b(?:delet|remov|upload)", re.I)
_RUNNING_COUNT = re.compile(r"seen|consumed|total|trained", re.I)
_WRAPPER = r"(?:(?:tensor|[Aa]rray|np\.float\d+)\(\[?)?"  # as Python prints a library's scalar
_UNIT = r"(?: ?[(\[](?:in )?(?:[kKMBT]|(?i:thousand|[mb]illion|trillion)s?)[)\]])?"
_PAIR = re.compile(
    rf"(?<![\w/.@=-])(?P<name>{_WORD}(?: {_WORD}){{0,4}}{_UNIT})['\"]?"
    rf"(?:(?: *[:=] *| +)['\"]?{_WRAPPER}(?P<value>{_NUMBER})(?P<unit>[A-Za-z]*)| *[:=])"
)
_LOSS_PAIR = re.compile(rf"loss\w*['\"]? *[:= ] *['\"]?{_WRAPPER}{_NUMBER}", re.I)
_NOISE = re.compile(r"^(?:.*\b(?:INFO|DEBUG|WARNING|m?s|secs?|[GM]i?B|\w+/s(?:ec)?) )| value$")
_SPLIT = re.compile(
    r"(?<![\w/.-])(validation|validate|valid|val|evaluation|eval|test)(-[\w./-]+)?(?![\w/.])", re.I
)
_STATED_SPLIT = re.compile(
    r"\b(?:split|mode|stage|phase|event)['\"]?[:=] *['\"]?(e?val\w*|test)\b", re.I
)
_DATA_SET = re.compile(r"\b(?:dataset|eval_set|domain)[:=] *([\w.-][\w./-]*)(?![:\w./-])", re.I)
_SUMMARY = re.compile(r"best|final|last|min|max|mean|average", re.I)
_SCALE = re.compile(r" ?(?:[kKMBGT]|bn|[mb]illion|trillion)\b(?![:=]|/\D)|(?![A-Za-z])")
_CONTEXT = {
    "epoch": re.compile(r"\bepoch['\"]? *[:=]? *\[?(\d+(?:\.\d+)?)", re.I),
    "rank": re.compile(
        r"(?:\b(?:global_|local_)?rank[ :=]*|\[(?:default|gpu ?|process ?)|^ *(?=\d+: ))(\d+)", re.I
    ),
}
_TIME = re.compile(r"\d{4}-\d\d-\d\d[ T]\d\d:\d\d:\d\d(?:[.,]\d+)?(?:Z|[+-]\d\d:?\d\d)?")
_ABBREVIATIONS = {"trl": "train_loss", "tel": "val_loss"}  # llm.c
_MOST_LETTERS = 4000  # of a line, that are searched

# Trainers that are known by a line that only they print.
_TRAINERS = {
    "megatron": r"iteration +\d+/ *\d+ \| *consumed samples|lm loss",
    "torchtitan": r"step: +\d+ +loss: ",
    "nanochat": r"step \d+/\d+ \([\d.]+%\) \| loss: |Step \d+ \| Validation bpb",
    "nanogpt": r"step \d+: train loss [^,\n]+, val loss|iter \d+: loss ",
}
# Their metrics get the names that their trackers use.
_TRACKER_NAMES = {
    "torchtitan": {
        "loss": "loss_metrics/global_avg_loss",
        "loss validate": "validation_metrics/loss",
    },
    "nanochat": {"loss": "train/loss", "Validation bpb": "val/bpb"},
    "nanogpt": {"train loss": "train/loss", "val loss": "val/loss", "loss": "batch loss"},
}


@dataclass
class Line:
    """The places of a line's fields, by name."""

    fields: dict[str, slice] = field(default_factory=dict)
    metrics: list[str] = field(default_factory=list)
    unread: list[str] = field(default_factory=list)  # metrics whose value or step is unreadable
    failed: list[str] = field(default_factory=list)  # metrics whose absence means NaN

    @property
    def has_step(self) -> bool:
        return any(name.startswith(COUNTER) for name in self.fields)


def trainer_of(text: str) -> str:
    return next((name for name, pattern in _TRAINERS.items() if re.search(pattern, text)), "")


def prints_a_loss(text: str) -> bool:
    return bool(_LOSS_PAIR.search(text))


def counter_rank(name: str, wanted: Wanted) -> int:
    """Of a line's counters, by their folded names, that of the lowest rank is the step."""
    if name == fold(wanted.step_key or ""):
        return -1
    return next(rank for rank, kind in enumerate(_COUNTER_KINDS) if re.search(kind, name))


def parse_line(text: str, trainer: str, wanted: Wanted) -> Line:
    text = text[:_MOST_LETTERS]
    counters = list(_STEP.finditer(text))
    without_counters = _STEP.sub(lambda counter: "|" * len(counter[0]), text)
    pairs = list(_PAIR.finditer(without_counters))
    line = _pairs(text, pairs, trainer, wanted)
    if counters:
        step = min(counters, key=lambda counter: counter_rank(fold(counter["name"]), wanted))
        is_progress = (step["total"] and not line.metrics) or "running" in text
        if is_progress and _EVALUATING.search(text[: step.start()]):  # as in [Eval batch=10/10]
            return Line()
        if not line.metrics and _ABOUT_AN_OLD_CHECKPOINT.search(text):
            return Line()
        if trainer == "megatron" and step["total"] and "|" in text and "lm loss" not in text:
            line.failed.append("lm loss")
        if step["total"] and (line.metrics or line.failed):
            line.fields[f"{SETTING}total_steps"] = slice(*step.span("total"))
    elif not line.has_step and not _belongs_to_step_above(text, pairs, line, trainer):
        return Line(unread=line.unread + line.metrics)
    if not line.metrics and not line.failed:
        line.fields = _without_a_metric(line.fields)
    for counter in reversed(counters):
        line.fields[COUNTER + fold(counter["name"])] = slice(*counter.span("step"))
    if line.metrics or line.failed:
        _add_context(line, text, wanted)
    return line


def _without_a_metric(fields: dict[str, slice]) -> dict[str, slice]:
    """What such a line says for those around it: the step, and the tokens so far."""
    kept = {name: place for name, place in fields.items() if name.startswith(COUNTER)}
    for name, place in fields.items():
        if role_of(name) in ("tokens", "total_tokens") and _RUNNING_COUNT.search(name):
            kept[TOKENS_APART + name] = place
    return kept


def _belongs_to_step_above(text: str, pairs: list[re.Match[str]], line: Line, trainer: str) -> bool:
    """A loss on a line of its own does, and so does an evaluation's."""
    if any(map(_SUMMARY.search, line.metrics)) or _UNREAD_STEP.search(text):
        return False
    is_alone = len(pairs) == 1 and pairs[0][0] == text.strip()
    is_evaluation = all(map(names_evaluation, line.metrics)) and "best" not in text.lower()
    is_prose = not any(is_loss(pair["name"].removesuffix(" value").split()[-1]) for pair in pairs)
    return (is_alone and not trainer) or (is_evaluation and not is_prose)


def _add_context(line: Line, text: str, wanted: Wanted) -> None:
    for name, pattern in _CONTEXT.items():
        found = pattern.search(text)
        if found:
            line.fields[name] = slice(*found.span(1))
    time = _TIME.search(text)
    if time and wanted.purpose == "live":
        line.fields["timestamp"] = slice(*time.span())


def _pairs(text: str, pairs: list[re.Match[str]], trainer: str, wanted: Wanted) -> Line:
    line = Line()
    first_metric = len(text)
    heading = ""  # as `val` in "val: loss 3.2"
    for pair in pairs:
        name = _NOISE.sub("", pair["name"])
        name = _ABBREVIATIONS.get(name, name)
        is_axis = role_of(name) in ("tokens", "total_tokens", "samples", "lr") and len(name) > 1
        if name == wanted.step_key and pair["value"]:
            line.fields[COUNTER + fold(name)] = slice(*pair.span("value"))
        elif is_axis or wanted.mentions(name):
            scale = pair["value"] and _SCALE.match(text, pair.end("value"))
            if scale:
                line.fields[name] = slice(pair.start("value"), scale.end())
        elif name == "total_weights" and pair["value"] and "completed step" in text:  # MaxText
            line.fields[f"{SETTING}batch_tokens"] = slice(*pair.span("value"))
        elif is_loss(name) or is_accuracy(name) or _is_spelt_out(name, wanted):
            first_metric = min(first_metric, pair.start())
            metric = _with_split(name, text, first_metric)
            metric = _TRACKER_NAMES.get(trainer, {}).get(metric, metric)
            if metric in line.fields and heading:
                metric = f"{name} {heading}"
            if _is_readable(pair, metric) and metric not in line.fields:
                line.fields[metric] = slice(pair.start("value"), pair.end("unit"))
                line.metrics.append(metric)
            else:
                line.unread.append(metric)
        elif not pair["value"]:
            heading = name
    # A perplexity beside its loss is not another metric.
    copies = [name for name in line.metrics if is_perplexity(name) and not wanted.asks_for(name)]
    copies += [name for name in line.metrics if is_perplexity(name) and wanted.many]
    if set(copies) != set(line.metrics):
        line.metrics = [name for name in line.metrics if name not in copies]
        line.fields = {name: place for name, place in line.fields.items() if name not in copies}
    return line


def _is_readable(pair: re.Match[str], name: str) -> bool:
    if not pair["value"]:
        return False
    if pair["unit"]:  # a throughput may be 511K, but a loss has no unit
        return bool(_SCALE.fullmatch(pair["unit"])) and not is_loss(name)
    has_decimal_comma = pair["value"].isdigit() and re.match(r",\d", pair.string[pair.end() :])
    return not has_decimal_comma


def _is_spelt_out(name: str, wanted: Wanted) -> bool:
    """Asked for by name, not by a glob: most of what a line holds is no metric."""
    return fold(name) in map(fold, wanted.asked)


def _with_split(name: str, text: str, first_metric: int) -> str:
    """As in "validation-web loss at iteration 100 on test set | lm loss value: 3.5"."""
    if not names_training(name) and not names_evaluation(name):
        found = _SPLIT.findall(text, 0, first_metric)
        words = [word.lower() for word, _ in found] or _STATED_SPLIT.findall(text)
        if words:
            split = "test" if "test" in words else words[0].lower()
            ending = max((ending for _, ending in found), default="")
            name = f"{name} {split}{ending}"
    if names_evaluation(name) and not names_training(name):
        return " ".join([name, *_DATA_SET.findall(text)])
    return name
