"""A/B decisions."""
