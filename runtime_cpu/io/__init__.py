"""Read the files of each target, and write outputs atomically."""
