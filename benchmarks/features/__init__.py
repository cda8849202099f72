"""What arbitrary masks and the score options cost: `python -m benchmarks.features --help`."""
