"""Rounding weights to the number formats, in PyTorch."""
