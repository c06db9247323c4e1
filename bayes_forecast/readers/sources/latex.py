"""Turns a LaTeX table into delimited text."""

import re

# With those of its arguments that are not the cell's text.
_TEX_COMMAND = re.compile(
    r"\\(?:multi(?:row|column)\{[^}]*\}\{[^}]*\}"
    r"|(?:[a-z]*color|cite[a-z]*|tnote|phantom)(?:\[\w*\])?\{[^}]*\}|[a-zA-Z]+|[,;])"
)
_TEX_POWER = re.compile(r"\s*\\(?:times|cdot)\s*10\^\{?(-?\d+)\}?")
_TEX_ERROR = re.compile(r"(?:_\{\s*)?\\pm")
_TEX_BREAK = re.compile(r"\\\\(?:\[[^\]]*\])?")
_TEX_RULE = re.compile(r"\\(?:c(?:midrule|line)(?:\(\w+\))?\{[^}]*\})|(?<!\\)%.*")


def tex_as_text(document: str) -> str:
    """A LaTeX tabular with tabs between its cells, line for line."""
    lines = []
    spanning: dict[int, str] = {}
    for line in document.split("\n"):
        line = _TEX_BREAK.sub("", _TEX_RULE.sub("", line))
        line = _TEX_POWER.sub(r"e\1", _TEX_ERROR.sub("±", line))
        cells = re.split(r"(?<!\\)&", line)
        if len(cells) == 1:
            lines.append("")
            continue
        for index, cell in enumerate(cells):
            # A command leaves a space, or its argument would join the digits before it.
            text = re.sub(r"[{}$\\~]", "", _TEX_COMMAND.sub(" ", cell))
            text = " ".join(text.split())
            if text:
                spanning[index] = text if r"\multirow" in cell else ""
            cells[index] = text or spanning.get(index, "")
        lines.append("\t".join(cells))
    return "\n".join([*lines, ""])
