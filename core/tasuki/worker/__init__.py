"""What both roles do: start, describe themselves, and hand pages to each other."""
