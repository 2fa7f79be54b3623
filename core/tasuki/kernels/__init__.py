"""The operations that the decoder is written against, and their implementations."""
