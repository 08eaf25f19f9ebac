"""The fixed conformance suite."""
