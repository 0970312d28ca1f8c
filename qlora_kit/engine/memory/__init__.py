"""All planning of memory: what a pass takes, what is left for it, and what gives way when that is short."""
