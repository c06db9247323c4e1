"""What people and training stacks call their columns."""

import re
import unicodedata
from functools import lru_cache

from bayes_forecast.readers.privacy import without_folders
from bayes_forecast.runs.columns import PLAN_COLUMNS, PLAN_TEXTS

# A role is what a column is for. Axes place a checkpoint, and labels are read as text.
AXES = ("step", "tokens", "samples", "lr", "time")
PLAN_ROLES = (*PLAN_COLUMNS, "total_steps", "warmup_steps", "sequence_length")
LABELS = ("run", "seed", "state", "metric", *PLAN_TEXTS)

_ACTIVE_COUNTS = (
    "active_params active_parameters n_active_params num_active_params num_active_parameters "
    "params_active n_params_active activated_params activated_parameters N_active N_act Na"
)
# Besides a role's own name. Where a table has several names for one role, the earliest wins.
_OTHER_NAMES = dict.fromkeys((*PLAN_ROLES, "seed", "state", "value"), "") | {
    "run": "run_name name display_name run_id run_uuid rung model model_name experiment",
    "metric": "key tag",
    "event": "description label",
    "kind": "type",
    "step": "global_step train/global_step trainer/global_step train/step train_step "
    "optimizer_step current_step current_steps global_steps iteration iter iter_num steps _step",
    "tokens": "tokens_seen seen_tokens n_tokens_seen num_input_tokens_seen consumed_tokens "
    "train/num_input_tokens_seen throughput/total_tokens train/tokens tokens_trained n_tokens "
    "num_tokens trained_tokens optim/total_tokens D",
    "samples": "consumed_samples samples_vs_steps",
    "lr": "learning_rate train/learning_rate train/lr optim/learning_rate optim/lr "
    "optim/learning_rate_group0 lr-AdamW lr-Adam",
    "time": "_timestamp timestamp wall_time datetime date logged_at ts created_at",
    "params": f"{_ACTIVE_COUNTS} n_params num_params parameters n_parameters num_parameters "
    "parameter_count param_count model_size model_params N",
    "total_params": "total_parameters params_total n_params_total n_total_params "
    "num_total_params N_total N_tot",
    "total_tokens": "planned_tokens token_budget train_tokens training_tokens",
    "total_steps": "stop_after_steps max_steps num_train_steps train_iters max_iters "
    "num_iterations",
    "total_flops": "total_flop flops flop training_flops training_flop train_flops train_flop "
    "flops_budget flop_budget compute compute_budget training_compute C",
    "batch_tokens": "tokens_per_step batch_size_in_tokens batch_size_tokens tokens_per_batch",
    "sequence_length": "seq_len seq_length train_seq_len",
    "warmup_steps": "warmup_iters lr_warmup_iters",
    "final_lr_fraction": "min_lr_ratio",
    "schedule": "lr_schedule",
    "peak_lr": "max_lr peak_learning_rate max_learning_rate",
    "unique_tokens": "unique_data n_unique_tokens",
    "epochs": "num_epochs n_epochs",
}

_UNIT = re.compile(
    r"(.+?)[\s_(\[]+(?:in[ _])?(k|m|b|t|thousand|million|billion|trillion)s?[)\]]?", re.I
)
_UNIT_SIZES = {"k": 1e3, "m": 1e6, "b": 1e9, "t": 1e12}
_LOSS = re.compile(r"loss|perplexity|cross.?entropy|(?<![a-z])(?:ppl|bpb|nll|xent|ce)(?![a-z])")
# Settings, W&B's bands, and the copies of a series that Megatron plots against another axis.
_BESIDE_A_LOSS = re.compile(
    r"loss.?(?:scale|coef|weight$|factor|type|fn|func)| vs (?:samples|tokens)$|__m(?:in|ax)$"
)
_PERPLEXITY = re.compile(r"perplexity|(?<![a-z])ppl(?![a-z])")
_LOGARITHM = re.compile(r"(?<![a-z])(?:log|ln)[\W_]*(?:ppl|perplexity)")
_ACCURACY = re.compile(
    r"accuracy|exact.?match|pass.?(?:@|at).?\w|(?<![a-z])(?:acc|em|f1|err|error|top.?\d)(?![a-z])"
)
_GAUGE = re.compile(r"norm|throughput|(?<![a-z])(?:mfu|tps)(?![a-z])")
_TRAINING = re.compile(r"(?<![a-z])train", re.I)
_EVALUATION = re.compile(r"(?<![a-z])(?:eval|val(?!ue)|test|dev(?![a-z])|h[eo]ld.?out)", re.I)
# Matched against folded names.
_MODEL_SIZE = re.compile(
    r"(?!.*(norm|batch|step|grad|lr|mem|update|rms|mean|std|max|min|seq|buffer|cache|queue"
    r"|window|world|data|sample|file)).*(param|size|depth|width|layers|nlayer|dmodel|nembd|hidden).*"
)
# As in pythia-1.4b, gpt_1p3B or the active part of 30B-A3B; but not a count of tokens or a batch.
_SIZE_IN_NAME = re.compile(
    r"(?<![\d.])(?<!bs)(?<!tok)(?<!tokens)(a?)(\d+(?:[.p]\d+)?)([mb])(?![a-z\d]|.?tok)", re.I
)
_COLOUR = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")
_INVISIBLE = str.maketrans("\u00a0\u202f", "  ", "\0\ufeff\u200b")
_DEFUSED_FORMULA = re.compile(r"'+[=+\-@\t\r]")
_EMPHASIS = re.compile(r"(\*\*|__|`|\*)([^*`]+)\1")


def tidy_text(text: str) -> str:
    """Remove what saving added: colours, padding, bold, the apostrophe that defuses a formula."""
    text = unicodedata.normalize("NFC", without_colour(text)).translate(_INVISIBLE).strip()
    emphasised = _EMPHASIS.fullmatch(text)
    if emphasised:
        return emphasised[2]
    return text[1:] if _DEFUSED_FORMULA.match(text) else text


def without_colour(text: str) -> str:
    return _COLOUR.sub("", text)


@lru_cache(maxsize=20_000)
def fold(name: str) -> str:
    """Remove case, spaces and punctuation. A leading underscore stays: `_step` is not `step`."""
    name = without_folders(name)  # so that a name with a path equals the one that is shown
    name = unicodedata.normalize("NFKC", name).strip().casefold()
    letters = re.sub(r"[\W_]+", "", name)
    return f"_{letters}" if name.startswith("_") else letters


def _ranked_roles() -> dict[str, tuple[str, int]]:
    ranked = {}
    for role, names in _OTHER_NAMES.items():
        for rank, name in enumerate([role, *names.split()]):
            ranked[fold(name)] = (role, rank)
    return ranked


_ROLES = _ranked_roles()


def split_unit(name: str) -> tuple[str, float]:
    """Separate a heading such as `params (M)` into its name and the size of its unit."""
    if len(name) > 100 or fold(name) in _ROLES:
        return name, 1.0
    match = _UNIT.fullmatch(name)
    if not match:
        return name, 1.0
    unit = match[2].lower()
    return match[1], _UNIT_SIZES["k" if unit == "thousand" else unit[0]]


def bare_name(name: str) -> str:
    """A heading folded, and without its unit."""
    return fold(split_unit(name)[0])


def role_of(name: str) -> str | None:
    known = _ROLES.get(bare_name(name))
    return known[0] if known else None


def rank_in_role(name: str) -> int:
    """Of several known names for one role, that of the lowest rank plays it."""
    return _ROLES[bare_name(name)][1]


def is_active_count(name: str) -> bool:
    return bare_name(name) in map(fold, _ACTIVE_COUNTS.split())


def is_model_size(name: str) -> bool:
    """Whether a setting of this name, such as `depth`, tells one model from another."""
    return bool(_MODEL_SIZE.fullmatch(fold(name)))


def size_in_name(name: str) -> float:
    """The count of parameters that a run's name suggests, or 0."""
    sizes = _SIZE_IN_NAME.findall(name)
    if not sizes:
        return 0.0
    names_active_part = len(sizes) > 1 and sizes[1][0]
    _, number, unit = sizes[1] if names_active_part else sizes[0]
    count = float(number.lower().replace("p", ".")) * _UNIT_SIZES[unit.lower()]
    return float(round(count))


def is_loss(name: str) -> bool:
    lower = unicodedata.normalize("NFKC", name).casefold()
    return bool(_LOSS.search(lower)) and not is_beside_a_loss(lower)


def is_beside_a_loss(name: str) -> bool:
    """Whether the name has a loss in it without being one, as `loss scale` has."""
    return bool(_BESIDE_A_LOSS.search(name.casefold()))


def is_perplexity(name: str) -> bool:
    """Whether the name says that its values are perplexities, and not their logarithms."""
    last_part = name.casefold().rpartition("/")[2]
    mentions = list(_LOSS.finditer(last_part)) or list(_LOSS.finditer(name.casefold()))
    if not mentions or _LOGARITHM.search(name.casefold()):
        return False
    return bool(_PERPLEXITY.fullmatch(mentions[-1][0]))


def is_accuracy(name: str) -> bool:
    """Whether the name is plainly that of an accuracy or an error rate."""
    return bool(_ACCURACY.search(name.casefold())) and not _LOSS.search(name.casefold())


def is_measured(name: str) -> bool:
    """Whether a value in this column shows that the run got as far as its row."""
    return is_loss(name) or is_accuracy(name) or bool(_GAUGE.search(name.casefold()))


def names_training(name: str) -> bool:
    return bool(_TRAINING.search(name))


def names_evaluation(name: str) -> bool:
    return bool(_EVALUATION.search(name))


def natural_order(text: object) -> list[str | int]:
    """A sort key that puts 9 before 10."""
    parts = re.split(r"([0-9]+)", str(text))
    return [int(part) if index % 2 else part for index, part in enumerate(parts)]
