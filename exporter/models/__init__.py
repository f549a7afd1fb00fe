"""Read a Hugging Face checkpoint or adapter into our description."""
