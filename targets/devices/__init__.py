"""Time and check a model on another machine, or under emulation."""
