"""The mechanisms that shardtune's scripts call. docs/api.md lists what is public."""

__version__ = "0.1.0"
