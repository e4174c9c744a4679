"""The caller's models, functions and data, as arrays and traced programs."""
