"""Whether to believe a fit, and what a model expects before one."""
