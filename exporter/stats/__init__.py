"""Measure the Hessians of each layer's inputs and outputs, and predict what compression costs."""
