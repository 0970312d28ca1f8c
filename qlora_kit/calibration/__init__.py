"""Rounding a model's weights to suit a sample of the user's data, for any format."""

METHOD = 2  # raised when the result changes, so that the cache is not used
