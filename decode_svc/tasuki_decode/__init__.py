"""The decode worker: gets each prompt computed, here or elsewhere, and writes its tokens."""
