"""Using what was trained: generating, and infer.py's commands."""
