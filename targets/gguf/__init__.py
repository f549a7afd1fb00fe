"""The GGUF file that our own runtime runs."""
