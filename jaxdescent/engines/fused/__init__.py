"""The fused engine: StableHLO, to loops, to one kernel."""
