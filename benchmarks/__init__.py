"""jaxmask's speed beside its peers' (`python -m benchmarks`) and the chart of it (`.chart`), what
arbitrary masks and score options cost (`.features`), a decoding step (`.cache`), a training step
(`.model`), the growth of memory and time with the tokens (`.memory`), and the time to compile one
layer and many (`.compiling`)."""
