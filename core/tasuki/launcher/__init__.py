"""`tasuki serve`: starts a gateway and workers on this machine, and keeps them running."""
