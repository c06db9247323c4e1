"""Building and sampling the PyMC model."""
