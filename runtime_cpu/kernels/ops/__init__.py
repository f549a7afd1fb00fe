"""The operators of a forward pass, and the sampler."""
