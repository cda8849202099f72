"""jaxmask's speed beside its peers' (`python -m benchmarks`) and its memory (`.memory`)."""
