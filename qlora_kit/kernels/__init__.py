"""The arithmetic of a pass. Tensors go in and tensors come out; nothing here knows a model."""
