"""What `init` and `import` do. Each writes one file, and has no result to present."""

from collections.abc import Sequence

import pandas as pd

from bayes_forecast.cli.privacy import shown_path
from bayes_forecast.cli.steps import Call, file_list, print_json
from bayes_forecast.files import new_file, write_csv
from bayes_forecast.formatting import format_count, printable
from bayes_forecast.intervals import records
from bayes_forecast.readers import read_runs
from bayes_forecast.readers.drafting import draft_ladder
from bayes_forecast.readers.ladders import without_private_columns
from bayes_forecast.report import tables
from bayes_forecast.report.blocks import Block, Code, Heading, Table
from bayes_forecast.report.terminal import show
from bayes_forecast.runs.runset import Ladder
from bayes_forecast.sentences import captions

LARGEST_EXACT = 2**53  # the integers that a float holds exactly
RUN_STYLES: dict[str, tables.Style | str] = {
    "points": "{:,}",
    "last_step": "{:,.0f}",
    "last_tokens": format_count,
    "progress": "{:.0%}",
    "last_loss": "{:.4f}",
}


def run_init(call: Call) -> None:
    sources = call.keywords.pop("sources")
    out = call.out_file(sources)
    draft = draft_ladder(sources, out.parent, **call.keywords)
    with new_file(out, call.overwrite) as scratch:
        scratch.write_text(draft.text, encoding="utf-8")
    if call.json:
        about = {"runs": draft.runs, "to_fill": draft.to_fill, "guessed": draft.guessed}
        print_json(file_list([out]) | about | _notes(draft.notes))
        return
    lines = captions.draft_summary(
        shown_path(out), draft.runs, draft.notes, draft.to_fill, draft.guessed
    )
    print("\n".join(map(printable, lines)))


def run_import(call: Call) -> None:
    source = call.keywords.pop("source")
    out = call.out_file([source])
    read = read_runs(source, **call.keywords)
    ladders = {name: without_private_columns(ladder) for name, ladder in read.items()}
    table = _tidy_table(ladders)
    with new_file(out, call.overwrite) as scratch:
        write_csv(table, scratch)
    if call.json:
        metrics = [_summary(ladder) for ladder in ladders.values()]
        print_json(file_list([out]) | {"rows": len(table), "metrics": metrics})
        return
    blocks: list[Block] = []
    for ladder in ladders.values():
        blocks += [Heading(f"Metric: {ladder.metric}"), _run_table(_runs(ladder))]
        blocks += [_account_table(ladder), *map(Code, ladder.notes)]
    show([*blocks, Code(captions.rows_written(len(table), shown_path(out)))])


def _tidy_table(ladders: dict[str, Ladder]) -> pd.DataFrame:
    parts = [ladder.to_table().assign(metric=name) for name, ladder in ladders.items()]
    table = pd.concat(parts, ignore_index=True)
    if list(ladders) == ["loss"]:  # any other name stays, since `track` checks a log against it
        table = table.drop(columns="metric")
    for name, column in table.select_dtypes(float).items():
        known = column.dropna()
        if name != "loss" and (known % 1 == 0).all() and (known < LARGEST_EXACT).all():
            table[name] = column.astype("Int64")
    return table


def _summary(ladder: Ladder) -> dict[str, object]:
    about: dict[str, object] = {
        "metric": ladder.metric,
        "runs": records(_runs(ladder)),
        "account": dict(ladder.account),
    }
    return about | _notes(ladder.notes)


def _account_table(ladder: Ladder) -> Table:
    """What became of each value of the metric. The notes say more of each cause."""
    counts = {**ladder.account, "in all": sum(ladder.account.values())}
    rows = [[cause.replace("_", " "), f"{count:,}"] for cause, count in counts.items()]
    return Table(["values read", "count"], rows, text_columns=1)


def _notes(notes: Sequence[str]) -> dict[str, list[str]]:
    return {"notes": list(notes), "note_codes": [getattr(note, "code", "note") for note in notes]}


def _runs(ladder: Ladder) -> pd.DataFrame:
    """How many points each run has, and how far it got."""
    by_run = ladder.checkpoints.groupby("run", observed=True)
    runs = by_run[["step", "tokens", "loss"]].last().add_prefix("last_")
    runs.insert(0, "points", by_run.size())
    runs["progress"] = runs["last_tokens"].to_numpy() / ladder.plans["total_tokens"].to_numpy()
    return runs.reset_index()


def _run_table(runs: pd.DataFrame) -> Table:
    columns = [tables.Column("run", lambda row: row["run"] or "(unnamed)", is_text=True)]
    for name, style in RUN_STYLES.items():
        if runs[name].notna().any():
            columns.append(tables.number(name, style, name.replace("_", " ")))
    return tables.table(runs, columns)
