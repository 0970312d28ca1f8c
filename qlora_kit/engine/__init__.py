"""Runs a model over examples: which path computes them, in which packs, and within which memory."""
