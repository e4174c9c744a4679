"""The public calls. Each checks its arguments into one `Config`, and returns a result."""
