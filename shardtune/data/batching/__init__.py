"""From rows to steps, micro-batches and prefix trees."""
