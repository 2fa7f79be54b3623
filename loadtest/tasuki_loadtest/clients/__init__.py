"""Sending one request, over HTTP or gRPC, and noting when each piece of its answer came."""
