"""Writing a trained model for other programs to load."""
