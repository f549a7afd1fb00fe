"""Text for calibration and evaluation: read from files, or written by the model."""
