"""What a training run needs around its loop: options, optimizer, checkpoints, exports and logs."""
