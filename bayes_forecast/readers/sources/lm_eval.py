"""The result files of lm-evaluation-harness, one a checkpoint. A metric is named like `hellaswag/acc_norm`."""

import json
import re
from pathlib import Path, PurePosixPath

from bayes_forecast.errors import InputError
from bayes_forecast.notes import Note
from bayes_forecast.readers.names import Wanted
from bayes_forecast.readers.sources.text import TextFile
from bayes_forecast.readers.table import Record, Table, batches_of, collect

_START = re.compile(rb'\s*\{\s*"results"\s*:\s*\{')
_STEP = re.compile(
    r"[-_.]*(?<![a-z])(?:global_?step|step|checkpoint|ckpt|iter)[-_=]?(\d+)(?![a-z\d]).*", re.I
)
_NOT_A_NAME = re.compile(
    r"|/|hf|huggingface|final|last|latest|main|unsharded|(?:checkpoint|ckpt|result|eval)s?", re.I
)
_DATE = re.compile(r"\d{4}-\d\d-\d\dT[\d.-]+")


def is_results(path: Path) -> bool:
    if path.suffix.lower() != ".json" or not path.is_file():
        return False
    with path.open("rb") as file:
        return bool(_START.match(file.read(256).removeprefix(b"\xef\xbb\xbf")))


def find_results(folder: Path) -> list[Path]:
    return sorted(filter(is_results, folder.rglob("*.json")))


def open_results(paths: list[Path], root: Path, wanted: Wanted) -> list[Table]:
    """A table of checkpoints for each run. Files of one checkpoint are merged, and the latest score stands."""
    runs: dict[str, dict[int | None, Record]] = {}
    repeated: dict[str, int] = {}
    for path in sorted(paths, key=lambda path: (_DATE.findall(path.name), path)):
        document = _parse(path)
        run, step = _checkpoint(
            document, path.relative_to(root) if root.is_dir() else Path(path.name)
        )
        record, scores = runs.setdefault(run, {}).setdefault(step, {}), _scores(document)
        repeated[run] = repeated.get(run, 0) + any(
            record.get(name, value) != value for name, value in scores.items()
        )
        record |= scores
    tables = []
    for run, checkpoints in runs.items():
        notes = []
        if None in checkpoints and len(checkpoints) > 1:
            notes.append(
                Note(
                    f"Left out the results of {run!r} in {root} that name no step.", code="no_step"
                )
            )
            del checkpoints[None]
        if repeated[run]:
            text = f"{root} scores a checkpoint of {run!r} more than once, and the latest scores are used."
            notes.append(Note(text, code="duplicates"))
        records = [
            scores | ({} if step is None else {"step": step})
            for step, scores in sorted(checkpoints.items())
        ]
        table = collect(
            str(root), batches_of(enumerate(records, 1)), wanted, unit="checkpoint", is_log=True
        )
        table.run, table.notes = run, notes
        tables.append(table)
    return tables


def _parse(path: Path) -> Record:
    try:
        return json.loads(TextFile(path).whole())
    except json.JSONDecodeError as problem:
        raise InputError(
            f"{path} is cut off or damaged ({problem}). Score it again.", code="bad_json"
        ) from None


def _scores(document: Record) -> Record:
    """The harness writes `acc,none` for a metric and its filter."""
    return {
        f"{task}/{key.removesuffix(',none')}": value
        for task, metrics in document["results"].items()
        if isinstance(metrics, dict)
        for key, value in metrics.items()
        if isinstance(value, int | float) and "_stderr" not in key
    }


def _checkpoint(document: Record, path: Path) -> tuple[str, int | None]:
    """The run and the step, from the model that was scored, or else from the file's own path."""
    settings = (document.get("config") or {}).get("model_args") or {}
    if isinstance(settings, str):
        settings = dict(pair.strip().partition("=")[::2] for pair in settings.split(","))
    model = PurePosixPath(str(settings.get("pretrained") or document.get("model_name") or "")).parts
    own = (*path.parent.parts, _DATE.sub("", path.stem).strip("_"))
    places = [str(settings.get("revision", "")), *reversed(model), *reversed(own)]
    step = next((int(found[1]) for place in places if (found := _STEP.search(place))), None)
    names = (_STEP.sub("", place) for place in places[1:])
    return next((name for name in names if not _NOT_A_NAME.fullmatch(name)), ""), step
