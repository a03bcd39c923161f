"""Report a run's progress: the bar, metrics.jsonl, curves, trackers and profiles."""
