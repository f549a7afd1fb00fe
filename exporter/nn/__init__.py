"""The one PyTorch forward pass, which runs any described model."""
