"""Starting a run, its checkpoints, exports, logs and evaluation."""
