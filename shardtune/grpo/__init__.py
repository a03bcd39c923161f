"""What only grpo.py needs: rows that are prompts, and groups of scored replies."""
