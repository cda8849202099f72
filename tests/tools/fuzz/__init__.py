"""A seeded differential fuzzer: `python -m tests.tools.fuzz --help`."""
