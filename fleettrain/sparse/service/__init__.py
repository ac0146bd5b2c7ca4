"""Tables that are sharded over servers, behind gRPC."""
