"""Loading an export in one process, and using it."""
