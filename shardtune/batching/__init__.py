"""Which samples form a step, which rank runs them, and how they are laid out."""
