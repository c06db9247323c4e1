"""The first and last steps of most commands: getting a fit, and delivering a result."""

from __future__ import annotations

import argparse
import json
import math
from pathlib import Path
from typing import TYPE_CHECKING, Any

from bayes_forecast.cli.options import fit_keywords, given, plan_keywords
from bayes_forecast.errors import InputError, option

if TYPE_CHECKING:
    from bayes_forecast.demo import Demo
    from bayes_forecast.fitting import Fit
    from bayes_forecast.results import Result
    from bayes_forecast.runs.runset import Ladder

SOURCE_HELP = "a saved fit.nc, or a ladder to fit first (a table, logs or a ladder.toml)"


def is_saved(source: str) -> bool:
    from bayes_forecast.storage import is_saved_fit

    return source.endswith(".nc") or is_saved_fit(source) or is_saved_fit(Path(source) / "fit.nc")


def read_source(source: str, args: argparse.Namespace, keywords: dict[str, Any]) -> Ladder:
    """Read a ladder as the options say, taking those that this uses up out of `keywords`."""
    from bayes_forecast.readers import read_ladder

    reading = {name: keywords.pop(name) for name in ("metric", "perplexity") if name in keywords}
    return read_ladder(source, **reading, **given(args, "columns"))


def obtain_fit(args: argparse.Namespace, *, check_hero: bool = False) -> Fit:
    """Load `args.source` if it is a saved fit, and otherwise fit it, if asked only once the hero is sound."""
    from bayes_forecast.fitting import fit
    from bayes_forecast.forecasting import resolve_hero
    from bayes_forecast.storage import load_one

    keywords = fit_keywords(args)
    if not is_saved(args.source):
        ladder = read_source(args.source, args, keywords)
        if check_hero:
            resolve_hero(
                ladder,
                None,
                args.hero,
                plan_keywords(args),
                **given(args, "every_tokens", "every_steps"),
            )
        return fit(ladder, **keywords)
    metric = keywords.pop("metric", None)
    refuse_refit(args.source, keywords | given(args, "columns"))
    return load_one(args.source, metric)


def refuse_refit(source: str, keywords: dict[str, Any]) -> None:
    if keywords:
        raise InputError(
            f"{option(next(iter(keywords)))} needs a new fit, and {source} is a saved one. Give the ladder instead.",
            "needs_ladder",
        )


def check_out(kind: type, args: argparse.Namespace) -> None:
    """Refuse `--out` now rather than after the slow work."""
    if args.out:
        from bayes_forecast.files import refuse_unwritable
        from bayes_forecast.report.outputs import check_folder

        check_folder(kind, args.out, args.overwrite)
        refuse_unwritable(args.out)


def deliver(result: Result | Demo, args: argparse.Namespace) -> None:
    """Write the result's files if there is an `--out`, then print it."""
    from bayes_forecast.report.outputs import write_result

    announce(
        result,
        args,
        write_result(result, args.out, args.overwrite, args.command_line) if args.out else [],
    )


def announce(result: Result | Demo, args: argparse.Namespace, files: list[Path]) -> None:
    """Print a result, and the files that were written of it."""
    from bayes_forecast.files import sha256
    from bayes_forecast.report.outputs import presenter

    hashes = {f"{path.stem}_sha256": sha256(path) for path in files if path.suffix == ".nc"}
    if args.json:
        print(
            json.dumps(
                _finite(result.to_dict() | {"files": list(map(str, files))} | hashes), indent=1
            )
        )
        return
    from bayes_forecast.report.blocks import Code, Paragraph
    from bayes_forecast.report.terminal import show

    wrote = (
        [Paragraph(f"Wrote {', '.join(path.name for path in files)} in {files[0].parent}")]
        if files
        else []
    )
    show(
        [
            *presenter(result).summary(result),
            *wrote,
            *(
                Code(f"SHA-256 of {name.removesuffix('_sha256')}.nc: {digest}")
                for name, digest in hashes.items()
            ),
        ]
    )


def _finite(value: object) -> object:
    """Strict JSON has no NaN or infinity, and knows no NumPy types."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    if hasattr(value, "tolist"):
        return _finite(value.tolist())
    return None if isinstance(value, float) and not math.isfinite(value) else value
