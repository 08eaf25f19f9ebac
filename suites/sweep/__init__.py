"""Verify and measure a grid of cases."""
