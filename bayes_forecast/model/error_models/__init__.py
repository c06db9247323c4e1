"""Error models, each frozen once released."""
