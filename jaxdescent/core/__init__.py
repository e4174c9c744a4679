"""One run, as pure JAX: its state, clock, step, evaluation and stopping."""
