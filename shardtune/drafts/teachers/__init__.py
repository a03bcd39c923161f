"""Teachers that are not in memory: dumps, sparse policies, and producers that run beside training."""
