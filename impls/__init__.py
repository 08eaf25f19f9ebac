"""The built-in implementations."""
