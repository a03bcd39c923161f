"""Draft models for speculative decoding: their methods, teachers, decoding and export."""
