"""Each API as a translation: its bodies to an ask, and deltas to its replies. No I/O."""
