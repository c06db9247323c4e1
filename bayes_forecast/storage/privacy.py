"""What stays out of a saved fit, since people publish it: unread columns, paths and links."""

import re
from collections.abc import Collection, Iterable
from dataclasses import replace

import pandas as pd

from bayes_forecast.notes import Finding, Note
from bayes_forecast.runs.runset import RunSet

HIDDEN = "(not stored)"
LINK = re.compile(r"\b[a-z][\w+]*://\S*[^\s.,;:)'\"]", re.IGNORECASE)
# The folders of a path from the root, from a home folder or from a drive. Its last name stays.
FOLDERS = re.compile(r"(?<![^\s'\"(\[{,;=`])(?:~\w*|[A-Za-z]:)?[/\\](?:[^\s/\\'\"]+[/\\]+)+")


def without_paths(text: str) -> str:
    """The text without its links, and with each absolute path cut down to its last name."""
    return FOLDERS.sub("", LINK.sub(HIDDEN, text))


class Redaction:
    """Takes the columns that no law reads out of runs, and their cells out of sentences.

    A column that splits the ladder into groups stays, with codes in place of its cells, so that
    the checks can still tell the groups apart.
    """

    def __init__(
        self,
        ladder: RunSet,
        heroes: Iterable[RunSet],
        read: Collection[str],
        findings: Iterable[Finding],
    ) -> None:
        self._ladder = ladder
        self._read = read
        self._stand_ins: dict[str, dict[object, str]] = {}  # by column and cell
        for runs in (ladder, *heroes):
            for column in self._unread(runs):
                cells = self._stand_ins.setdefault(column, {})
                cells.update(dict.fromkeys(runs.plans[column], HIDDEN))

        named = {finding.values.get("column") for finding in findings}
        self._codes: dict[str, list[str]] = {}  # by column and rung
        for column in self._unread(ladder):
            values = ladder.plans[column]
            groups, labels = pd.factorize(values, use_na_sentinel=False)
            # A column of numbers is a measure rather than a label, unless a check says otherwise.
            is_label = values.dtype != float or column in named
            if is_label and 1 < len(labels) < len(values):
                self._codes[column] = [f"group {group + 1}" for group in groups]
                self._stand_ins[column].update(zip(values, self._codes[column], strict=True))

    def _unread(self, runs: RunSet) -> list[str]:
        return [column for column in runs.extra_columns if column not in self._read]

    def runs(self, runs: RunSet) -> RunSet:
        plans = runs.plans.drop(columns=self._unread(runs))
        if runs is self._ladder:
            for column, codes in self._codes.items():
                plans[column] = codes
        return replace(runs, plans=plans)

    def text(self, text: str, context: str = "") -> str:
        """The text without paths, or the cells of any column that it or `context` names."""
        for column, stand_ins in self._stand_ins.items():
            if column in text or column in context:
                text = _replace_words(text, stand_ins)
        return without_paths(text)

    def note(self, note: str) -> Note:
        # A ladder that was built by hand may have plain strings for notes.
        about = getattr(note, "about", None)
        return Note(self.text(note), getattr(note, "code", "note"), about and without_paths(about))

    def finding(self, finding: Finding) -> Finding:
        values = dict(finding.values)
        for key, value in values.items():
            if isinstance(value, str):
                values[key] = self.text(value, finding.text)
        text = self.text(finding.text)
        remedy = self.text(finding.remedy, finding.text)
        return replace(finding, text=text, remedy=remedy, values=values)


def _replace_words(text: str, stand_ins: dict[object, str]) -> str:
    words = [cell for cell in stand_ins if isinstance(cell, str) and cell and cell in text]
    if not words:
        return text
    longest_first = sorted(words, key=len, reverse=True)
    pattern = rf"(?<!\w)(?:{'|'.join(map(re.escape, longest_first))})(?!\w)"
    return re.sub(pattern, lambda found: stand_ins[found[0]], text)
