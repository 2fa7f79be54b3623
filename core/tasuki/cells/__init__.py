"""Small processes, for work on a client's input that may crash or never end."""
