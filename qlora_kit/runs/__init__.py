"""What is stored of a run, in the format that docs/runs.md describes."""
