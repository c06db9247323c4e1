"""The result files of lm-evaluation-harness and of lighteval, each of which scores a checkpoint.

`read_evaluations` gives every score with what its file states of it, and `settle` keeps one for
each checkpoint. A metric is named like `hellaswag/acc_norm`.
"""

import json
import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import pairwise
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

import pandas as pd

from bayes_forecast.errors import InputError
from bayes_forecast.notes import Note, counted, listed
from bayes_forecast.readers.privacy import shown_address, without_folders
from bayes_forecast.readers.wanted import how_to_choose
from bayes_forecast.runs.numbers import parse_number

type Document = Mapping[str, Any]  # parsed JSON

_FIRST_KEY = re.compile(r'\s*\{\s*"(?:results|config_general)"\s*:\s*\{')
_RESULTS_KEY = re.compile(rb'"results"\s*:\s*\{')
_HARNESS_KEYS = {"n-shot", "configs", "versions", "config_general"}
_MOST_BYTES = 32 * 2**20  # a judgement: of a result file that only its keys mark as one
_DATE = re.compile(r"\d{4}-\d\d-\d\dT[\d.-]*\d")
_STEP = re.compile(
    r"[-_.]*(?<![a-z])(?:(?:epoch|checkpoint|ckpt)[-_=]?\d*[-_])*"
    r"(?:(?:global_?)?steps?|checkpoint|ckpt|iter(?:ation)?)[-_=]?"
    r"(\d+(?:\.\d+)?k|\d{1,3}(?:,\d{3})+|\d+)(?![a-z\d]).*",
    re.I,
)
_EPOCH_AND_STEP = re.compile(r"(?:checkpoint|ckpt)[-_]?(\d+)[-_](\d{1,7})(?:\.[a-z]+)?$", re.I)
_CHECKPOINTS = re.compile(r"(?:checkpoint|ckpt)s?", re.I)
_LIGHTEVAL_KEY = re.compile(r"(?P<name>.+?)(?:\|(?P<shots>\d+)(?:\|[01])?)?")
_STAGE = re.compile(r"(?:stage|phase)[-_]?(\d+).*", re.I)
_FINAL = re.compile(r"(?:(?:checkpoint|ckpt|model)[-_])?final(?:[-_](?:checkpoint|model))?", re.I)
_NOT_A_RUN = re.compile(
    r"|/|\d+|hf(?:[-_]model)?|huggingface|last|latest|best|main|(?:checkpoint|ckpt|result|eval)s?"
    r"|unsharded|converted|consolidated|items",
    re.I,
)


class Checkpoint(NamedTuple):
    """Which model a file scores."""

    run: str
    step: float  # NaN if none is named
    is_final: bool  # whether it is named as the end of its run
    branch: str  # what stands before the step, such as "stage2"; "" for the first stage
    label: str  # as a message names it
    origin: str  # the model and the file's folder, which tell checkpoints without a step apart
    home: str  # the folders above the run's own, which tell models of one name apart


class TaskResult(NamedTuple):
    """What a file states of one task."""

    task: str
    scores: Mapping[str, object]
    shots: float  # NaN if unknown, like `questions`
    questions: float
    is_trial: bool  # whether only some of the task's questions were asked
    groups: tuple[str, ...]  # every group that the task belongs to
    suite: str = ""


def is_results(path: Path) -> bool:
    """Whether a file is named, begins or has its keys as either harness writes it."""
    if path.suffix.lower() != ".json" or not path.is_file():
        return False
    if _DATE.fullmatch(path.stem.removeprefix("results_")):
        return True
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        if _FIRST_KEY.match(file.read(256)):
            return True
    return path.stat().st_size < _MOST_BYTES and _has_harness_keys(path.read_bytes())


def _has_harness_keys(content: bytes) -> bool:
    try:
        document = json.loads(content) if _RESULTS_KEY.search(content) else None
    except (ValueError, RecursionError):
        return False
    if not isinstance(document, dict) or not isinstance(document.get("results"), dict):
        return False
    config = document.get("config")
    names_its_model = isinstance(config, dict) and "model_args" in config
    return names_its_model or bool(_HARNESS_KEYS & set(document))


def find_results(source: Path) -> list[Path]:
    """The result files in a folder, or the file itself if it is one."""
    candidates = sorted(source.rglob("*.json")) if source.is_dir() else [source]
    return [path for path in candidates if is_results(path)]


def read_results(
    paths: Sequence[Path], root: Path, is_wanted: Callable[[str], bool]
) -> tuple[pd.DataFrame, list[Note]]:
    """One `value` for each wanted `metric`, `run` and `step`, and notes of what was left out."""
    evaluations = read_evaluations(paths, root)
    return settle(evaluations[evaluations["metric"].map(is_wanted).astype(bool)])


def read_evaluations(paths: Sequence[Path], root: Path) -> pd.DataFrame:
    """Every score in these files of the folder `root`, the oldest first.

    The columns are `metric` and `value`, and the fields of `Checkpoint` and `TaskResult`.
    """
    rows: list[dict[str, object]] = []
    for path in sorted(paths, key=lambda path: (_DATE.findall(path.name), path)):
        name = path.relative_to(root) if root.is_dir() else Path(path.name)
        try:
            rows += _scores(json.loads(path.read_bytes()), name)
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise InputError(
                f"{name} is cut off, or is not as an evaluation harness writes it ({error}). Score "
                "that checkpoint again, or remove the file.",
                "bad_json",
            ) from None
    columns = ["metric", "value", *Checkpoint._fields, *TaskResult._fields]
    table = pd.DataFrame(rows, columns=columns).drop(columns="scores")

    # Two suites may give one name to different prompts.
    is_shared = table.groupby("task")["suite"].transform("nunique") > 1
    for column in ("task", "metric"):
        table[column] = table[column].mask(is_shared, table["suite"] + "|" + table[column])
    return table.astype({"is_trial": bool, "is_final": bool})


def _scores(document: Document, path: Path) -> Iterator[dict[str, object]]:
    if "config_general" in document:
        checkpoint = _checkpoint(*_lighteval_model(document), path)
        results = _lighteval_tasks(document)
    else:
        checkpoint = _checkpoint(*_harness_model(document), path)
        results = _harness_tasks(document)
    for result in results:
        for key, value in result.scores.items():
            if isinstance(value, int | float) and "_stderr" not in key:
                # lm-evaluation-harness writes `acc,none` for a metric and its filter.
                metric = without_folders(f"{result.task}/{key.removesuffix(',none')}")
                yield {"metric": metric, "value": value, **checkpoint._asdict(), **result._asdict()}


def _section(document: Document, name: str) -> Document:
    return document.get(name) or {}


def _number(*candidates: float | None) -> float:
    """The first that is stated, or NaN."""
    return next((float(value) for value in candidates if value is not None), math.nan)


def _size(asked: float | None, in_all: float | None, limit: float | None) -> tuple[float, bool]:
    """How many questions were asked, and whether that is only some. A limit under 1 is a share."""
    if asked is not None and in_all is not None:
        return asked, asked < in_all
    if limit is None:
        return math.nan, False
    return (limit if limit >= 1 else math.nan), True


def _as_group(group: TaskResult, subjects: Sequence[TaskResult]) -> TaskResult:
    """A group has its subjects' questions, and their shots if it states none."""
    shots = {subject.shots for subject in subjects}
    return group._replace(
        shots=shots.pop() if len(shots) == 1 and math.isnan(group.shots) else group.shots,
        questions=sum(subject.questions for subject in subjects),
        is_trial=any(subject.is_trial for subject in subjects),
    )


def _harness_model(document: Document) -> tuple[str, str]:
    """The model's name or path, and its revision."""
    settings = _section(_section(document, "config"), "model_args")
    if isinstance(settings, str):
        pairs = [pair.strip().partition("=") for pair in settings.split(",")]
        settings = {key: value for key, _, value in pairs}
    # An adapter is what was trained, and `pretrained` only its base.
    model = settings.get("peft") or settings.get("pretrained") or document.get("model_name")
    parts = filter(None, (model, settings.get("subfolder")))
    return "/".join(map(str, parts)), str(settings.get("revision") or "")


def _harness_tasks(document: Document) -> list[TaskResult]:
    config = _section(document, "config")
    children = _section(document, "group_subtasks")
    results = []
    for task, scores in document["results"].items():
        samples = _section(_section(document, "n-samples"), task)
        size = _size(samples.get("effective"), samples.get("original"), config.get("limit"))
        shots = _number(
            _section(document, "n-shot").get(task),
            _section(_section(document, "configs"), task).get("num_fewshot"),
            config.get("num_fewshot"),
        )
        results.append(TaskResult(task, scores, shots, *size, _groups_above(task, children)))

    leaves = [result for result in results if not children.get(result.task)]
    for index, result in enumerate(results):
        subjects = [leaf for leaf in leaves if result.task in leaf.groups]
        if subjects:
            results[index] = _as_group(result, subjects)
    return results


def _groups_above(task: str, children: Mapping[str, Sequence[str]]) -> tuple[str, ...]:
    others = {group: members for group, members in children.items() if group != task}
    groups: list[str] = []
    for group, members in others.items():
        if task in members:
            groups += [group, *_groups_above(group, others)]
    return tuple(groups)


def _lighteval_model(document: Document) -> tuple[str, str]:
    general = document["config_general"]
    config = _section(general, "model_config")
    model = general.get("model_name") or config.get("model_name") or ""
    return str(model), str(config.get("revision") or "")


def _lighteval_tasks(document: Document) -> list[TaskResult]:
    """Keys are `suite|task:subject|shots`, or lack the suite. A group's subject is `_average`."""
    limit = document["config_general"].get("max_samples")
    configs = _section(document, "config_tasks")
    results = []
    for key, scores in document["results"].items():
        if key == "all":
            continue  # the mean over whichever tasks were run together
        parts = _LIGHTEVAL_KEY.fullmatch(key)
        name, shots = parts.groups("nan") if parts else (key, "nan")
        suite, _, task = name.rpartition("|")
        config = _section(configs, key) or _section(configs, name)
        size = _size(config.get("effective_num_docs"), config.get("original_num_docs"), limit)
        groups = (task.partition(":")[0],) if ":" in task else ()
        results.append(TaskResult(task, scores, float(shots), *size, groups, suite))

    leaves = [result for result in results if not result.task.endswith(":_average")]
    for index, result in enumerate(results):
        if result.task.endswith(":_average"):
            subjects = [leaf for leaf in leaves if leaf.groups == result.groups]
            subjects = [leaf for leaf in subjects if leaf.shots == result.shots]
            group = result._replace(task=result.groups[0], groups=())
            results[index] = _as_group(group, subjects) if subjects else group
    return results


def _checkpoint(model: str, revision: str, path: Path) -> Checkpoint:
    """From the revision and the model that was scored, or else from the file's own path."""
    if "://" in model:
        model = shown_address(model).partition("://")[2]
    model_parts = PurePosixPath(model.replace("\\", "/")).parts[::-1]
    file_name = _DATE.sub("", path.stem).strip("_")
    places = [revision, *model_parts, file_name, *path.parent.parts[::-1]]

    run = ""
    branch = ""
    home = ""
    for depth, place in enumerate(places[1:], 1):
        name = _STEP.sub("", place)
        if _STAGE.fullmatch(name):
            branch = name
        elif not (_NOT_A_RUN.fullmatch(name) or _FINAL.fullmatch(name)):
            run = name
            home = "/".join(model_parts[depth:])
            break
    if _STEP.search(revision):
        branch = _STEP.sub("", revision) or branch
    stage = _STAGE.fullmatch(branch)
    if stage and int(stage[1]) <= 1:
        branch = ""

    # A folder above the run, such as `ckpt2`, says nothing of a checkpoint unless it says "step".
    above = [place for place in home.split("/") if "step" not in place.lower()]
    places = [place for place in places if not place or place not in above]
    with_step = [found for found in map(_STEP.search, places) if found]
    in_checkpoints = [own for own, upper in pairwise(model_parts) if _CHECKPOINTS.fullmatch(upper)]
    numbered = (revision, *model_parts[:1], *(own for own in in_checkpoints if own not in above))
    bare_numbers = [place for place in numbered if place.isdecimal()]
    steps = list(map(_step_in, with_step)) + bare_numbers
    names = (
        [found.string for found in with_step] + [place for place in places if place] + [path.name]
    )
    # The file's own folder names the checkpoint only where the model does not.
    nearest = [revision, *model_parts[:2]] if model else places[:3]
    return Checkpoint(
        run=run,
        step=parse_number(steps[0]) if steps else math.nan,
        is_final=any(_FINAL.fullmatch(place) for place in nearest),
        branch=branch,
        label=names[0] if run in names[0] else f"{run} {names[0]}",
        origin=f"{model} {revision} {path.parent}",
        home=home,
    )


def _step_in(found: re.Match[str]) -> str:
    """In fairseq's `checkpoint_1_1000`, the smaller number counts epochs."""
    pair = _EPOCH_AND_STEP.search(found[0])
    return max(pair.groups(), key=int) if pair else found[1]


def settle(evaluations: pd.DataFrame) -> tuple[pd.DataFrame, list[Note]]:
    """Keep one score of each metric at each checkpoint, and account for the others.

    A `step` of NaN then stands for the end of the run.

    Raises
    ------
    InputError
        If a metric was scored at several numbers of shots, or a run's checkpoints cannot be told
        apart.
    """
    table = evaluations
    notes = []
    for find_unusable, code, cause in _CAUSES:
        is_unusable = find_unusable(table)
        if is_unusable.any():
            notes.append(_left_out(table[is_unusable], cause, code))
            table = table[~is_unusable]
    _require_one_number_of_shots(table)
    _require_one_end(table)
    _require_one_model(table)

    keys = ["metric", "run", "step"]
    is_replaced = table.drop_duplicates([*keys, "value"], keep="last").duplicated(keys, keep="last")
    if is_replaced.any():
        replaced = table.loc[is_replaced.index[is_replaced]]
        notes.append(_left_out(replaced, "for a later one of the same checkpoint", "duplicates"))
    return table.drop_duplicates(keys, keep="last"), notes


def _left_out(rows: pd.DataFrame, cause: str, code: str) -> Note:
    text = f"Left out {counted(len(rows), 'score')} {cause}: {listed(rows['label'].unique())}."
    return Note(text, code)


def _is_not_a_number(table: pd.DataFrame) -> pd.Series:
    return ~table["value"].map(math.isfinite).astype(bool)


def _is_outdone_trial(table: pd.DataFrame) -> pd.Series:
    """A trial counts only if no checkpoint was asked more of that task."""
    size = table["questions"].fillna(0.0).where(table["is_trial"], math.inf)
    return size < size.groupby(table["metric"]).transform("max")


def _is_of_later_stage(table: pd.DataFrame) -> pd.Series:
    is_numbered = table["branch"].map(_STAGE.fullmatch).notna()
    is_one_of_several = table.groupby("run")["branch"].transform("nunique") > 1
    return (table["branch"] != "") & (is_numbered | is_one_of_several)


def _is_unplaced(table: pd.DataFrame) -> pd.Series:
    """Without a step, a run's only checkpoint is its end. One among others may be anywhere."""
    is_placed = table["step"].notna() | table["is_final"]
    return ~is_placed & is_placed.groupby(table["run"]).transform("any")


_CAUSES = (
    (_is_not_a_number, "scores_left_out", "for not being finite"),
    (_is_outdone_trial, "trials_left_out", "from a trial on fewer questions than the others"),
    (_is_of_later_stage, "later_stage", "from a later stage, which may count its own steps"),
    (_is_unplaced, "no_step", "of a checkpoint that is named neither by a step nor `final`"),
)


def _require_one_number_of_shots(table: pd.DataFrame) -> None:
    for metric, own in table.dropna(subset="shots").groupby("metric", sort=False):
        if own["shots"].nunique() > 1:
            ways = [
                f"{shots:g}-shot for {listed(runs.unique())}"
                for shots, runs in own.groupby("shots")["run"]
            ]
            choice = how_to_choose("shots", f"{own['shots'].mode().iloc[0]:g}")
            raise InputError(
                f"{metric!r} was scored {' and '.join(ways)}, and such scores do not lie on one "
                f"curve. Score all checkpoints alike, or choose with {choice} or a `shots` "
                "column in the table of tasks.",
                "mixed_shots",
            )


def _require_one_model(table: pd.DataFrame) -> None:
    """A later score replaces one of the same model, not of its namesake in another folder."""
    known = table[table["home"] != ""]
    checkpoints = known.groupby(["metric", "run", "step"], dropna=False)[["home", "value"]]
    is_shared = (checkpoints.transform("nunique") > 1).all(axis=1)
    if is_shared.any():
        metric, label = known[is_shared].iloc[0][["metric", "label"]]
        raise InputError(
            f"{metric!r} has different scores for {label}, from models of that name in different "
            "folders. Give only the results of the models in the ladder.",
            "several_values",
        )


def _require_one_end(table: pd.DataFrame) -> None:
    unplaced = table[table["step"].isna() & ~table["is_final"]]
    for (run, metric), own in unplaced.groupby(["run", "metric"], sort=False):
        if own["origin"].nunique() > 1 and own["value"].nunique() > 1:
            raise InputError(
                f"{metric!r} has {len(own)} different scores for {run!r}, and none names a step. "
                "Put the step in the model's path or revision or in the result's folder, as in "
                "step1000.",
                "no_steps",
            )
