"""The host's loop over chunks of steps."""
