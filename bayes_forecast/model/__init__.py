"""Model variants: their files, priors, laws and error model."""
