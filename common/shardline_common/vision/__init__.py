"""Decoding images, and each family's way of turning one into the inputs of its tower."""
