"""What only distill.py needs: a frozen teacher beside the model that trains."""
