"""A config -> a run folder with a trained adapter."""
