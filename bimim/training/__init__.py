"""The training loop that all tasks share, and the files of a run directory."""
