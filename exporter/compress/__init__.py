"""Factor and quantize a model, one block at a time."""
