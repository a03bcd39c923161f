"""Adapters: their targets, start, loading and merging."""
