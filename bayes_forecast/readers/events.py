"""The events that a team declares for its run."""

import numpy as np
import pandas as pd

from bayes_forecast.errors import InputError
from bayes_forecast.readers.columns import ROW, ColumnReader
from bayes_forecast.readers.names import Wanted, fold, listing
from bayes_forecast.readers.sources import Source, describe, open_tables, read_failures
from bayes_forecast.runs.live import EVENT_KINDS


def read_events(source: Source) -> pd.DataFrame:
    """Read a table of `step`, `event` and `kind`, in its own order."""
    origin, wanted = describe(source), Wanted(losses=False)
    with read_failures(origin):
        tables = open_tables(source, wanted)
        header = tables[0].header if len(tables) == 1 else []
        roles = wanted.find_roles(origin, header)
        if missing := [role for role in ("step", "event", "kind") if role not in roles]:
            raise InputError(
                f"{origin} has no `{missing[0]}` column. Events need step, event and kind; it has: "
                f"{listing(header) or 'none'}."
            )
        step, event, kind = roles["step"], roles["event"], roles["kind"]
        reader = ColumnReader(tables[0], numbers=[step], labels=[event, kind])
        arrays = reader.whole()
    steps = arrays[step].astype(float)
    names, kinds = (np.array(list(reader.texts[column]), object)[arrays[column]] for column in (event, kind))
    for row, at, text in zip(arrays[ROW], steps, kinds, strict=True):
        if not (at >= 0 and at.is_integer()):
            raise reader.refusal(row, step, "give the event's step as a whole number without separators.")
        if fold(text) not in EVENT_KINDS:
            raise reader.refusal(row, kind, f"{text[:60]!r} is not a kind. Use one of {', '.join(EVENT_KINDS)}.")
    events = pd.DataFrame({"step": steps, "event": names, "kind": [fold(text) for text in kinds]})
    return events.astype({"event": str, "kind": str})
