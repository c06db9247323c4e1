"""Results as terminal text, figures, tables and pages.

A result names its presenter, a module of this package, in `_presenter`. A presenter only lays out:

- `FILES`, a `Files`: the names of what the result's command writes.
- `summary(result)`: the blocks that a terminal or a notebook shows.
- `report(result)`: a `Report`, with the page's blocks, the figure and the other files' contents.

`outputs` does all the writing, and the sentences come from `bayes_forecast.sentences`.
"""
