"""jaxmask's speed beside its peers' (`python -m benchmarks`), what arbitrary masks and score
options cost (`.features`), and its memory (`.memory`)."""
