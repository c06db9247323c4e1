"""The steps that commands share: from the flags to a ladder or a fit, and delivering a result."""

from __future__ import annotations

import json
import math
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import bayes_forecast as bf
from bayes_forecast.cli import flags
from bayes_forecast.cli.privacy import openable_path, shown_path
from bayes_forecast.errors import InputError, option
from bayes_forecast.files import refuse_existing, refuse_unwritable, sha256

if TYPE_CHECKING:
    from bayes_forecast.demo import Demo
    from bayes_forecast.results import Result


@dataclass
class Call:
    """A command as it was typed.

    Each step takes the keywords that it uses out of `keywords`, and the rest go to the library.
    """

    keywords: dict[str, Any]
    command_line: str  # as a report may quote it
    out: Path | None = None
    overwrite: bool = False
    json: bool = False

    def given(self, *some: flags.Flag) -> dict[str, Any]:
        """The keywords of those of these flags that were given."""
        names = flags.keywords_of(some)
        return {name: self.keywords[name] for name in names if name in self.keywords}

    def take(self, *some: flags.Flag) -> dict[str, Any]:
        """The same, taken out of `keywords`."""
        return {name: self.keywords.pop(name) for name in self.given(*some)}

    @property
    def is_saved(self) -> bool:
        """Whether the source is a saved fit rather than a ladder."""
        return is_saved(self.keywords["source"])

    def ladder(self) -> bf.Ladder:
        """Read the source, which must not be a saved fit."""
        if self.is_saved:
            message = f"{self.keywords['source']} is a saved fit. Give the ladder instead."
            raise InputError(message, "needs_ladder")
        ladder = bf.read_ladder(self.keywords.pop("source"), **self.take(*flags.READING))
        if ladder.data_columns and self.keywords.get("hero"):
            from bayes_forecast.planning import as_runs

            return ladder.on_data_of(as_runs(self.keywords["hero"]))
        return ladder

    def fit(self, *, needs_hero: bool = True) -> bf.Fit:
        """Load the source if it is a saved fit, and otherwise fit it."""
        from bayes_forecast.storage import load_one

        if self.is_saved:
            return load_one(*self.saved_source())
        ladder = self.ladder()
        if needs_hero:
            self.check_hero(ladder)
        return bf.fit(ladder, **self.take(*flags.FIT))

    def saved_source(self) -> tuple[str, str | None]:
        """The saved fit's path and the chosen metric. Flags that need a new fit are refused."""
        source = self.keywords.pop("source")
        metric = self.keywords.pop("metric", None)
        for keyword in self.given(*flags.FIT, *flags.READING):
            raise InputError(
                f"{option(keyword)} needs a new fit, and {source} is a saved one. "
                "Give the ladder instead.",
                "needs_ladder",
            )
        return source, metric

    def check_hero(self, ladder: bf.Ladder) -> None:
        """Refuse a hero that cannot be planned now, rather than after the fit."""
        from bayes_forecast.planning import as_runs, resolve_hero

        hero = self.keywords.get("hero")
        if hero is not None:
            hero = as_runs(hero)
            self.keywords["hero"] = hero  # so that the file is read once
        plan = self.given(*flags.PLAN)
        resolve_hero(ladder, None, hero, plan, **self.given(*flags.CHECKPOINTS))

    def check_folder(self, presenter_name: str) -> None:
        """Refuse `--out` now, rather than after the slow work."""
        if self.out:
            from bayes_forecast.report.folder import claim
            from bayes_forecast.report.outputs import presenter

            claim(presenter(presenter_name).FILES, self.out, self.overwrite)
            refuse_unwritable(self.out)

    def out_file(self, sources: Iterable[str] = ()) -> Path:
        """`--out` where it names one file, checked in the same way."""
        assert self.out
        if os.path.isdir(self.out):  # noqa: PTH112 (pathlib raises on an overlong path)
            message = f"{self.out} is a folder. Give --out the name of a file."
            raise InputError(message, "not_a_file")
        for source in sources:
            if os.path.realpath(source.replace("\0", "")) == os.path.realpath(self.out):
                message = f"{self.out} is being read. Give --out another name."
                raise InputError(message, "output_is_source")
        if not self.overwrite:
            refuse_existing([self.out])
        refuse_unwritable(self.out.parent)
        return self.out

    def deliver(self, result: Result | Demo) -> None:
        """Write the result's files if there is an `--out`, and then print it."""
        from bayes_forecast.report.outputs import write_result

        files = []
        if self.out:
            files = write_result(result, self.out, self.overwrite, self.command_line)
        self.show(result, files)

    def show(self, result: Result | Demo, files: Sequence[Path]) -> None:
        """Print a result, and the files that were written of it."""
        hashes = {path.name: sha256(path) for path in files if path.suffix == ".nc"}
        if self.json:
            print_json(result.to_dict() | file_list(files) | _hash_keys(hashes))
            return
        from bayes_forecast.report.blocks import Code, Paragraph
        from bayes_forecast.report.outputs import summary_of
        from bayes_forecast.report.terminal import show
        from bayes_forecast.sentences import captions

        blocks = summary_of(result)
        if files:
            names = [path.name for path in files]
            blocks.append(Paragraph(captions.files_written(names, shown_path(files[0].parent))))
        show(blocks + [Code(captions.file_hash(name, digest)) for name, digest in hashes.items()])


def is_saved(source: str) -> bool:
    from bayes_forecast.storage import is_saved_fit

    folder = Path(source)
    candidates = (folder, folder / "fit.nc", folder / "accuracy.nc")
    return source.endswith(".nc") or any(map(is_saved_fit, candidates))


def file_list(files: Iterable[Path]) -> dict[str, list[str]]:
    """The JSON's `files`."""
    return {"files": [openable_path(path) for path in files]}


def print_json(value: object) -> None:
    print(json.dumps(_strict(value), indent=1))


def _hash_keys(hashes: Mapping[str, str]) -> dict[str, str]:
    """`fit_sha256`, also where a shared folder has made the file `compare_fit.nc`."""
    keys = {}
    for name, digest in hashes.items():
        kind = name.removesuffix(".nc").rpartition("_")[2]
        keys[f"{kind}_sha256"] = digest
    return keys


def _strict(value: object) -> object:
    """Strict JSON has no NaN or infinity, and knows no NumPy types."""
    if isinstance(value, dict):
        return {key: _strict(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_strict(item) for item in value]
    if hasattr(value, "tolist"):
        return _strict(value.tolist())
    return None if isinstance(value, float) and not math.isfinite(value) else value
