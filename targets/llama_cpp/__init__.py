"""A standard GGUF file, which stock llama.cpp runs."""
