"""Time and check a model: here, on another machine, or under emulation."""
