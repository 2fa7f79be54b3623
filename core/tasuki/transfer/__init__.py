"""Ways of copying KV pages from a peer into our own."""
