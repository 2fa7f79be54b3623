"""The gateway: takes requests over HTTP and gRPC, routes them, and turns tokens into text."""
