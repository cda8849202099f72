"""Most of the suite's time goes into compiling programs that then run once."""

import functools

import jax


def quick_jit(function, **options):
    """`jax.jit`, but on a CPU it spends less effort on machine code. It does not nest."""
    return jax.jit(function, compiler_options=_low_effort(), **options)


@functools.cache
def _low_effort():
    if jax.default_backend() != "cpu":
        return None
    options = {"xla_backend_optimization_level": 0}
    if jax.__version_info__ < (0, 11):  # Later versions have only the slower emitters.
        options["xla_cpu_use_fusion_emitters"] = False
    return options
