"""The execution context of a call, and the chunk loop."""
