"""Benchmarks and long checks. Run them from the repository's root: python -m benchmarks.NAME --help."""
