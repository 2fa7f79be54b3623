"""A model: its files, its description, its weights and its equations."""
