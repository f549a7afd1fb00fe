"""Compile the kernels, load their object code, and give them threads."""
