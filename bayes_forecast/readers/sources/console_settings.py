"""What a launch prints of its plan: the model's size, the batch and the length."""

import math
import re

from bayes_forecast.readers.plans import SMALLEST_COUNT, plan_in_config
from bayes_forecast.readers.sources.console_lines import WHOLE
from bayes_forecast.runs.columns import Plan
from bayes_forecast.runs.numbers import parse_number

_COUNT = rf"({WHOLE}(?:\.\d+)?(?: ?(?:[KMBGT]|million|billion)\b)?)"
_IS = r"[ .:=|]+"
# Under the names of a configuration. A small total_batch_size may be in sequences.
_PATTERNS = {
    "n_params": r"(?<!active )(?<!embedding )(?:number (?:of )?(?:trainable )?|total |num_)"
    rf"param(?:eter)?s{_IS}{_COUNT}|^total +: (\d{{1,3}}(?:,\d{{3}}){{2,}})$"
    rf"|size: {_COUNT} total parameters",
    "billions": rf"total number of parameters in billions{_IS}(\d+\.?\d*)",
    "active_params": rf"active(?: param(?:eter)?s)?{_IS}"
    r"(\d{1,3}(?:,\d{3}){2,}|[\d.]+ ?[MB]\b)",
    "num_experts": rf"\b(?:moe_)?num_experts{_IS}{_COUNT}",
    "tensor_ranks": rf"\btensor_model_parallel_size{_IS}(\d+)",
    "pipeline_ranks": rf"\bpipeline_model_parallel_size{_IS}(\d+)",
    "total_tokens": rf"total number of training tokens{_IS}{_COUNT}",
    "total_samples": rf"\btrain_samples{_IS}{_COUNT}",
    "total_steps": rf"total (?:optimization )?steps{_IS}{_COUNT}",
    "warmup_steps": r"total steps \d+ \(warmup (\d+)\)",
    "batch_tokens": rf"tokens per (?:iteration will be|iteration|step|batch){_IS}{_COUNT}"
    rf"|total_batch_size(?={_IS}[\d,]{{5}}){_IS}{_COUNT}|{_COUNT} tokens per (?:train )?step"
    rf"|total batch size {_COUNT} =>",
    "batch_sequences": rf"(?:global batch size|\b(?:global|train)_batch_size){_IS}{_COUNT}",
    "sequence_length": rf"(?:\bseq_length|sequence length|maximum context length){_IS}{_COUNT}",
}
_SETTINGS = {name: re.compile(pattern, re.I) for name, pattern in _PATTERNS.items()}
_SHARD = re.compile(r"number of parameters on .*model parallel rank (\([\d, ]+\)|\d+): (\d+)")
_ANY_SETTING = re.compile(r"param|total|active|expert|tokens per|size|length|samples", re.I)
_MOST_ROUNDING = 0.05  # a judgement: the share by which a printed size may be off, and be taken
_SHARD_OVERLAP = 0.02  # a judgement: the share of parameters that several shards may each count


def may_print_settings(line: str) -> bool:
    return bool(_ANY_SETTING.search(line))


def printed_settings(line: str) -> dict[str, str]:
    shard = _SHARD.search(line)
    if shard:
        return {f"shard {shard[1]}": shard[2]}
    printed = {}
    for name, pattern in _SETTINGS.items():
        found = pattern.search(line)
        if found:
            printed[name] = next(filter(None, found.groups()))
    if printed.get("n_params", "")[-1:].isalpha():
        printed["rounded_params"] = printed.pop("n_params")
    if "billions" in printed:
        printed["rounded_params"] = f"{printed.pop('billions')}B"
    return printed


def plan_of(settings: dict[str, str]) -> Plan:
    size = _size(settings)
    plan = plan_in_config(settings | {"n_params": size})
    length = plan.get("sequence_length")
    if length and "batch_sequences" in settings:
        plan.setdefault("batch_tokens", parse_number(settings["batch_sequences"]) * length)
    if length and "total_samples" in settings:
        plan.setdefault("total_tokens", parse_number(settings["total_samples"]) * length)
    if "total_tokens" in plan and "total_steps" in plan:
        plan.setdefault("batch_tokens", plan["total_tokens"] / plan["total_steps"])
    return plan


def _size(settings: dict[str, str]) -> float:
    """The most exact count of parameters that was printed, or NaN.

    Megatron prints each shard's count, and a total rounded to ten million. The shards' sum is the
    count if the total, or the number of shards, shows that none is missing.
    """
    exact = parse_number(settings.get("n_params", "0"))
    if exact >= SMALLEST_COUNT:
        return exact
    shards = [float(count) for name, count in settings.items() if name.startswith("shard ")]
    if "rounded_params" not in settings:
        ranks = int(settings.get("tensor_ranks", 1)) * int(settings.get("pipeline_ranks", 1))
        is_known = "tensor_ranks" in settings and "num_experts" not in settings
        return sum(shards) if is_known and len(shards) == ranks else math.nan
    printed = settings["rounded_params"]
    total = parse_number(printed)
    last_digit = re.sub(r"0(?=\D*$)", "1", re.sub(r"\d", "0", printed.replace(",", "")))
    rounding = parse_number(last_digit) / 2
    if shards and abs(sum(shards) - total) <= rounding + _SHARD_OVERLAP * total:
        return sum(shards)
    return total if rounding <= _MOST_ROUNDING * total else math.nan
