"""The pytest plugin. Loads no torch until a test needs it."""
