"""Scorers that pick one of several options: their rows, batches, model, metrics and export."""
