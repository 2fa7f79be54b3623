"""`tasuki bench` and `tasuki plan`: the same seeded work on any server, timed as users see it."""
