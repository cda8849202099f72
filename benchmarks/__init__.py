"""jaxmask's speed beside its peers' (`python -m benchmarks`) and the chart of it (`.chart`), what
arbitrary masks and score options cost (`.features`), a decoding step (`.cache`), a training step
(`.model`), and the growth of memory and time with the tokens (`.memory`)."""
