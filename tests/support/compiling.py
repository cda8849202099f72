"""Most of the suite's time goes into compiling programs that then run once.

On a CPU, XLA is told to spend less effort on machine code. Its passes over the program still run,
and no arithmetic is relaxed.
"""

import functools
import gc
import importlib.util
import os
from pathlib import Path

import jax

_MOST_MAPPINGS = 30_000
_QUICK_SETTINGS = {
    "jax_disable_most_optimizations": True,
    "jax_enable_compilation_cache": False,  # Even unused, it hashes programs.
    "jax_traceback_in_locations_limit": 0,
}
_CPU_ONLY = {"xla_cpu_parallel_codegen_split_count": 1}
if jax.__version_info__ < (0, 11):  # Later versions have only the slower emitters.
    _CPU_ONLY["xla_cpu_use_fusion_emitters"] = False


def quick_jit(function, **options):
    """`jax.jit` with little effort on a CPU, even if a GPU is installed. It does not nest."""
    return jax.jit(function, compiler_options=_low_effort(), **options)


def compile_everything_quickly():
    """The same for eager operations, every `jit` and child processes, where no GPU can be in use.

    It must come before JAX's first operation.
    """
    if jax.config.jax_platforms != "cpu" and importlib.util.find_spec("jax_plugins"):
        return
    for name, value in _QUICK_SETTINGS.items():
        jax.config.update(name, value)
        os.environ[name.upper()] = str(value)
    flags = (f"--{name}={str(value).lower()}" for name, value in _CPU_ONLY.items())
    os.environ["XLA_FLAGS"] = " ".join([*flags, os.environ["XLA_FLAGS"]])


def lower_kernels_quickly():
    """Mosaic sorts values by name, and verifies a kernel to print each: a fifth of its time."""
    if jax.__version_info__ < (0, 11, 2):
        return
    from jax.experimental.mosaic.gpu.layout_inference import ValueSite

    def name(site):
        text = site.operation.operation.get_asm(assume_verified=True, skip_regions=True)
        return f"{text.partition('(')[0]}:{site.type.name}-{site.index}"

    ValueSite.__str__ = name


def users_environment():
    """For a child process whose programs take longer to run than to compile."""
    ours = "XLA_FLAGS", *map(str.upper, _QUICK_SETTINGS)
    return {name: value for name, value in os.environ.items() if name not in ours}


def forget_programs_if_crowded():
    """A CPU program takes hundreds of memory mappings, and Linux allows a process 65,530."""
    mappings = Path("/proc/self/maps")
    if mappings.exists() and mappings.read_bytes().count(b"\n") > _MOST_MAPPINGS:
        jax.clear_caches()
        gc.collect()


@functools.cache
def _low_effort():
    is_cpu = jax.default_backend() == "cpu"
    return {"xla_backend_optimization_level": 0, **_CPU_ONLY} if is_cpu else None
