"""The gRPC messages, the channels that carry them, and conversion to our own types."""
