"""What an export runs within: options, outputs, resuming, memory, devices and processes."""
