"""The account of a metric's values: each is kept, or is counted under a cause."""

from collections import Counter

from bayes_forecast.notes import Note, counted, listed

KEPT = "kept"
# Why a value was left out, by the code of its note.
CAUSES = {
    "other_rows": "in rows that were not chosen",
    "other_runs": "of runs that were not chosen",
    "later_rows": "logged after the time asked for",
    "half_written": "on a last line that looks half written; if it is whole, add a line break",
    "unread_lines": "on lines that could not be read",
    "damaged_events": "in damaged events",
    "damaged_rest": "or more, in the rest of a file that is damaged",
    "text_rows": "or remarks, in rows of text without a number",
    "commented_rows": "in rows that are commented out with #",
    "other_table": "or other rows, in a second table with other columns",
    "totals_row": "in a last row of totals",
    "unfinished_runs": "of runs whose state is not 'finished', at an unknown point of the run",
    "evaluation_only": "of a launch that logged one step only, as validate() does",
    "other_model": "of a launch that trained a model of another size",
    "unplaced_points": "with no step or token count",
    "evaluation_batches": "counted by an evaluation's batches rather than by training steps",
    "rolled_back": "that a restart or rollback replaced",
    "repeated_checkpoint": "whose checkpoint is given again",
    "second_value": "logged at the last step after its first value, as a test loss is",
    "held_value": "that only repeat the last evaluation",
    "averaged_values": "by taking the mean of the ranks or repeats at each step",
    "missing_ranks": "at a last step that not every rank has logged yet",
    "step_zero": "at step 0, before any training",
    "placeholder_loss": "with a placeholder loss such as -1 or 1e9",
    "zero_loss": "with the placeholder loss 0",
    "nan_loss": "whose loss was logged as NaN",
    "infinite_loss": "whose loss is infinite or a stand-in such as 1.8e308",
    "diverged_tail": "after a divergence, from which the loss stays over 25% above its best",
    "before_fork": "from before a fork, which belong to the run that it left",
}
# What else is done to points. Their number goes in the braces.
_CHANGES = {
    "blank_loss": "Skipped {} where the loss is blank",
    "zero_as_nan": "Read {} with a loss of 0 as NaN",
    "late_points": "Put {} in their place that were logged after later ones",
    "converted_perplexity": "Converted {} from perplexity to loss in nats",
    "interpolated_tokens": "Interpolated `tokens` for {}",
    "interpolated_lr": "Interpolated `lr` for {}",
    "tokens_counted_on": "Counted tokens on for {} after the logged count began again",
    "tokens_overruled": "Used batch_tokens for {} whose logged token count disagrees",
    "steps_began_again": "Placed {} by their tokens alone, since the step count begins again",
    "equal_steps": "Assumed equal steps, from total_tokens and total_steps, for {}",
    "total_steps_converted": "Turned total_steps into tokens at the rate logged for {}",
    "warmup_steps_converted": "Turned warmup_steps into tokens at the rate logged for {}",
    "final_losses": "Took {} as final, each being its run's only one",
}
# The user asked for these, and needs no note of them.
_UNREMARKABLE = ("other_rows", "other_runs", "later_rows")


class Account:
    """Counts what is done to points, and says it in one note for each cause."""

    def __init__(self) -> None:
        self._by_run: dict[str, Counter[str]] = {}
        self._first_place: dict[str, str] = {}

    def count(self, code: str, count: int, place: str, run: str = "") -> None:
        if count:
            self._by_run.setdefault(code, Counter())[run] += count
            self._first_place.setdefault(code, place)

    def totals(self, kept: int) -> dict[str, int]:
        """The values kept, and those left out for each cause."""
        causes = [code for code in CAUSES if code in self._by_run]
        return {KEPT: kept} | {code: self._by_run[code].total() for code in causes}

    def notes(self) -> list[Note]:
        return [self._note(code) for code in self._by_run if code not in _UNREMARKABLE]

    def _note(self, code: str) -> Note:
        runs = self._by_run[code]
        points = counted(runs.total(), "point")
        done = (
            f"Dropped {points} {CAUSES[code]}" if code in CAUSES else _CHANGES[code].format(points)
        )
        place = f"{'first at' if runs.total() > 1 else 'at'} {self._first_place[code]}"
        shares = listed((f"{name}: {count:,}" for name, count in runs.items() if name), 6)
        return Note(f"{done} ({shares}; {place})." if shares else f"{done} ({place}).", code)
