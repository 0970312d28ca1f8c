"""What a row means. Everything in it is either read, or known to be harmless; anything else stops the run."""
