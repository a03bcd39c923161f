"""Loading, adapters, kernels, sharding, memory and the self-check."""
