"""A model on torch tensors, on any device, over a set of operations that can be swapped."""
