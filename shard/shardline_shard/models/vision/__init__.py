"""Vision towers in front of native decoders."""
