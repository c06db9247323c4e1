"""The checks and caveats that go with every forecast."""
