"""Score, gate, time and report on what was written."""
