"""The life of a rank: assembly, memory, warm-up and the gRPC service."""
