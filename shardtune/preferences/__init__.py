"""Tuning on preferences: what only dpo.py needs."""
