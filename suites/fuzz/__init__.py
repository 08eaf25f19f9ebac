"""The search for failing cases."""
