"""`python -m jaxmask`: runs masked attention forward and backward, checks it and times it."""

import argparse
import functools
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

import jaxmask as jm
from jaxmask._src.backends.registry import Implementation, named
from jaxmask._src.core.device import default_device

_TOKENS, _WINDOW, _DIM = 4096, 1024, 64
_DOCUMENT_LENGTHS = (1900, 400, 1796)
_TOLERANCES = {"bfloat16": 2e-2, "float16": 3e-3, "float32": 1e-4}


def _main() -> int:
    parser = argparse.ArgumentParser(prog="python -m jaxmask", description=__doc__)
    device = default_device()
    is_gpu = device.platform == "gpu"
    parser.add_argument("--implementation", choices=get_args(Implementation))
    parser.add_argument("--dtype", choices=_TOLERANCES, default="bfloat16" if is_gpu else "float32")
    implementation, dtype = vars(parser.parse_args()).values()
    heads, tolerance = 16 if is_gpu else 2, _TOLERANCES[dtype]
    shape = (1, _TOKENS, heads, _DIM)
    *inputs, d_out = (jax.random.normal(jax.random.key(seed), shape, dtype) for seed in range(4))
    ids = np.repeat(np.arange(len(_DOCUMENT_LENGTHS)), _DOCUMENT_LENGTHS)
    mask = jm.sliding_window(_WINDOW) & jm.segments(ids)

    if implementation is not None and named(implementation).needs_cuda and not is_gpu:
        parser.error(f"--implementation {implementation} needs a GPU, got {device.device_kind}.")
    try:
        report = jm.explain(*inputs, mask=mask, implementation=implementation)
    except ValueError as error:
        parser.error(str(error))
    print(f"{_TOKENS:,} tokens, {heads} heads of {_DIM}, {jnp.dtype(dtype)}, {device.device_kind}")
    print(f"\n{mask.show(_TOKENS, _TOKENS, tile=report.tile_shape)}\n")
    print(f"backend: {report.implementation}, because {report.reason}")
    print(f"skipping tiles saves {report.work_saved:.0%} of the work", flush=True)

    ours = _with_gradients(functools.partial(jm.attention, implementation=implementation))
    exact = _with_gradients(functools.partial(jm.attention, implementation="reference"))
    expected = exact(*(x.astype(jnp.float32) for x in (*inputs, d_out)), mask)
    errors = list(map(_relative_error, ours(*inputs, d_out, mask), expected))
    parts = (f"{n} {e:.1e}" for n, e in zip(("output", "dq", "dk", "dv"), errors, strict=True))
    print(f"relative error against the float32 reference: {', '.join(parts)}", flush=True)
    if not all(error < tolerance for error in errors):
        print(f"That is wrong: expected less than {tolerance}.", file=sys.stderr)
        return 1

    dense = _with_gradients(jax.nn.dot_product_attention)
    our_time = _milliseconds(lambda: ours(*inputs, d_out, mask))
    dense_mask = mask.to_array(_TOKENS, _TOKENS)
    dense_time = _milliseconds(lambda: dense(*inputs, d_out, dense_mask))
    print(
        f"forward and backward: jaxmask {our_time:.2f} ms, jax.nn with a dense mask "
        f"{dense_time:.2f} ms ({dense_time / our_time:.1f} times as long)"
    )
    return 0


def _with_gradients(attend: Callable[..., Array]) -> Callable[..., tuple[Array, ...]]:
    @jax.jit
    def run(q: Array, k: Array, v: Array, d_out: Array, mask: Any) -> tuple[Array, ...]:
        out, pull_back = jax.vjp(functools.partial(attend, mask=mask), q, k, v)
        return out, *pull_back(d_out)

    return run


def _relative_error(got: Array, expected: Array) -> float:
    return float(jnp.linalg.norm((got - expected).ravel()) / jnp.linalg.norm(expected.ravel()))


def _milliseconds(run: Callable[[], Any]) -> float:
    def once() -> float:
        start = time.perf_counter()
        jax.block_until_ready(run())
        return 1e3 * (time.perf_counter() - start)

    once()  # Compiles.
    return statistics.median(once() for _ in range(3))


if __name__ == "__main__":
    sys.exit(_main())
