"""The loop that plans, runs and applies steps, and what it takes to build one."""
