"""jaxmask's speed beside its peers' (`python -m benchmarks`) and the chart of it (`.chart`), what
arbitrary masks and score options cost (`.features`), a decoding step (`.cache`), a training step
(`.model`), a `jvp` (`.tangents`), the growth of memory and time with the tokens (`.memory`), the
time to compile one layer and many (`.compiling`), and what sharding costs a device (`.sharding`).

They share one harness. In a job (`jobs`), each `contender` on a case is compiled (`programs`); then
`measure` has a `checker` hold it against the `oracle`, and times it (`timing`) for the `report`.
"""
