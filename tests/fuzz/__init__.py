"""A seeded differential fuzzer: `python -m tests.fuzz --help`."""
