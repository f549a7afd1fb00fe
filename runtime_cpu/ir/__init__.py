"""What a compressed model is, whatever file holds it."""
