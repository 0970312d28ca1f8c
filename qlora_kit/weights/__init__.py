"""A base model: its description, its files, the formats of its weights, and how they load."""
