"""Users' files: finding, unlocking and reading them, and recognising their layouts."""
