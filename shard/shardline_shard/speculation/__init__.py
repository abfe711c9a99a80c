"""Guessing the next tokens. A draft is accepted only if it equals the sample, so no guess can change an answer."""
