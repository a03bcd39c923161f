"""Loading a model, making it fast, proving the fast path, and sharding it."""
