"""From a file's directory of tensors to the tasks of a step. Nothing in the file is trusted before it is checked."""
