"""Questions asked of a fit, answered as labelled arrays and plain sentences."""
