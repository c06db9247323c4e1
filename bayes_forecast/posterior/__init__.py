"""A fit as data: conditioning, saving and loading, in NumPy."""
