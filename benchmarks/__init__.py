"""Speed and memory targets, measured. Run each module with `python -m`."""
