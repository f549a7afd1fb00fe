"""A folder of float factors that transformers loads."""
