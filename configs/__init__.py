"""Settings for the example and the benchmark, and the reader that they share."""
