"""Number formats and rotations in NumPy. `quant.solvers` rounds weights to them with PyTorch."""
