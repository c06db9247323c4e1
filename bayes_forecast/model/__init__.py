"""The model: a scaling law, its priors, and Gaussian terms for what the law misses.

docs/model.md has the equations.
"""

# Raise this with any change to what the same draws would forecast. A saved fit of another revision
# keeps its issued forecast, and is fitted again for anything new. Files that name none have 0.
REVISION = 1
