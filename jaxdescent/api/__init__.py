"""The public calls: each checks its arguments, builds a job and returns a result."""
