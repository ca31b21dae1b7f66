"""The request path that HTTP and gRPC share."""
