"""GGUF models, which are made to look like any other checkpoint."""
