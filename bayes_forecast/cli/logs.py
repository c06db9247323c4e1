"""The `init` and `import` commands."""

from __future__ import annotations

import argparse
import json
import math
import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from bayes_forecast.cli.options import add_column_option
from bayes_forecast.errors import InputError
from bayes_forecast.files import refuse_existing, refuse_unwritable, staged_file
from bayes_forecast.report.text import printable, write_csv
from bayes_forecast.runs.numbers import format_count

if TYPE_CHECKING:
    from bayes_forecast.intervals import Row
    from bayes_forecast.runs.runset import Ladder


def add_commands(commands: argparse._SubParsersAction) -> None:
    """Register the commands."""
    summary = "draft a ladder.toml from training logs, marking what is left to fill in"
    init = commands.add_parser(
        "init", help=summary, description=f"{summary[0].upper()}{summary[1:]}."
    )
    init.add_argument(
        "sources", nargs="+", metavar="PATH", help="log files, folders, W&B runs or MLflow stores"
    )
    _add_options(init, "ladder.toml", "the metric to forecast, where the logs have several")
    init.set_defaults(run=run_init)

    summary = "write logs as a tidy table, and say what was read and dropped"
    tidy = commands.add_parser(
        "import", help=summary, description=f"{summary[0].upper()}{summary[1:]}."
    )
    tidy.add_argument(
        "source", metavar="SOURCE", help="a ladder.toml, log file, folder, W&B run or MLflow store"
    )
    _add_options(tidy, "ladder.csv", "the metric to read, or a pattern such as 'loss_*'")
    tidy.set_defaults(run=run_import)


def _file(text: str) -> Path:
    if text.endswith(("/", "\\")):
        raise argparse.ArgumentTypeError(f"{text} is a folder; give the name of a file")
    return Path(text)


def _add_options(parser: argparse.ArgumentParser, out: str, metric_help: str) -> None:
    parser.add_argument("--metric", metavar="NAME", help=metric_help)
    parser.add_argument(
        "--perplexity", action="store_true", help="the metric is a perplexity: take its log"
    )
    add_column_option(parser)
    parser.add_argument(
        "--out", type=_file, default=Path(out), metavar="FILE", help=f"default: {out}"
    )
    parser.add_argument("--overwrite", action="store_true", help="replace the file if it exists")
    parser.add_argument("--json", action="store_true", help="print the summary as JSON")


def run_init(args: argparse.Namespace) -> None:
    from bayes_forecast.notes import counted, listed
    from bayes_forecast.readers.drafting import draft_ladder

    _check_out(args)
    draft = draft_ladder(
        args.sources,
        args.out.parent,
        metric=args.metric,
        perplexity=args.perplexity,
        columns=args.columns,
    )
    with staged_file(args.out) as path:
        refuse_existing([] if args.overwrite else [args.out])
        path.write_text(draft.text, encoding="utf-8")
    if args.json:
        summary = {"files": [str(args.out)], "runs": draft.runs, "to_fill": draft.to_fill}
        print(json.dumps(summary | {"guessed": draft.guessed, **_notes(draft.notes)}, indent=2))
        return
    _say(
        [
            f"Wrote {args.out} with {counted(len(draft.runs), 'run')}: {listed(draft.runs, 12)}.",
            *draft.notes,
        ]
    )
    if draft.to_fill:
        _say([f"Fill in: {listed(draft.to_fill, 12)}."])
    if draft.guessed:
        _say([f"Check these guesses: {listed(draft.guessed, 12)}."])
    _say([f"Then check what it reads with: bayes-forecast import {args.out}"])


def run_import(args: argparse.Namespace) -> None:
    import pandas as pd

    from bayes_forecast.readers import read_runs

    _check_out(args)
    ladders = read_runs(
        args.source, metric=args.metric, perplexity=args.perplexity, columns=args.columns
    )
    # The metric's name travels with the table, since tracking checks a live log against it.
    named = list(ladders) != ["loss"]
    tables = [
        runs.to_table().assign(**{"metric": name} if named else {})
        for name, runs in ladders.items()
    ]
    table = pd.concat(tables, ignore_index=True)
    for name, column in table.select_dtypes(float).items():
        if name != "loss" and ((column.dropna() % 1 == 0) & (column.dropna() < 2**53)).all():
            table[name] = column.astype("Int64")
    with staged_file(args.out) as path:
        refuse_existing([] if args.overwrite else [args.out])
        write_csv(table, path)
    summaries = [_summarise(runs) for runs in ladders.values()]
    if args.json:
        print(
            json.dumps(
                {"files": [str(args.out)], "rows": len(table), "metrics": summaries}, indent=2
            )
        )
        return
    for summary in summaries:
        _say([f"Metric: {summary['metric']}", "", *_run_table(summary["runs"]), ""])
        _say([*(summary["notes"] or ["Nothing was dropped."]), ""])
    _say([f"Wrote {len(table):,} rows to {args.out}."])


def _check_out(args: argparse.Namespace) -> None:
    if os.path.isdir(args.out):  # noqa: PTH112 (Path.is_dir can raise)
        raise InputError(
            f"{args.out} is a folder. Give --out the name of a file.", code="not_a_file"
        )
    for source in args.sources if "sources" in args else [args.source]:
        if os.path.realpath(source.replace("\0", "")) == os.path.realpath(args.out):
            raise InputError(
                f"{args.out} is being read. Give --out another name.", code="output_is_source"
            )
    refuse_existing([] if args.overwrite else [args.out])
    refuse_unwritable(args.out.parent)


def _notes(notes: Sequence[str]) -> dict[str, list[str]]:
    return {"notes": list(notes), "note_codes": [getattr(note, "code", "note") for note in notes]}


def _summarise(ladder: Ladder) -> Row:
    by_run = ladder.checkpoints.groupby("run", observed=True)
    last = by_run[["step", "tokens", "loss"]].last().add_prefix("last_")
    last["progress"] = last["last_tokens"].to_numpy() / ladder.plans["total_tokens"].to_numpy()
    runs = [
        {"run": name, "points": int(points)}
        | {key: None if math.isnan(value) else value for key, value in row.items()}
        for (name, row), points in zip(last.iterrows(), by_run.size(), strict=True)
    ]
    return {"metric": ladder.metric, "runs": runs, **_notes(ladder.notes)}


def _run_table(runs: list[Row]) -> list[str]:
    styles = {
        "points": "{:,}".format,
        "last_step": "{:,.0f}".format,
        "last_tokens": format_count,
        "progress": "{:.0%}".format,
        "last_loss": "{:.4f}".format,
    }
    columns = [["run", *(printable(run["run"]) or "(unnamed)" for run in runs)]]
    for key, style in styles.items():
        if any(run[key] is not None for run in runs):
            columns.append(
                [
                    key.replace("_", " "),
                    *("" if run[key] is None else style(run[key]) for run in runs),
                ]
            )
    widths = [max(map(len, column)) for column in columns]
    return [
        "  ".join([name.ljust(widths[0]), *map(str.rjust, cells, widths[1:])])
        for name, *cells in zip(*columns, strict=True)
    ]


def _say(lines: Iterable[str]) -> None:
    for line in lines:
        print(printable(line))
