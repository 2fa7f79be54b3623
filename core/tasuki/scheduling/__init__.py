"""What to compute next, and in which pages: plain Python, with no tensors, clock or I/O."""
