"""Times a whole decoding step, the append included, as the capacity and the tokens held vary.

The steps run in a `scan` over a donated cache. The last one is checked against dense attention.
"""

import argparse
import functools
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

import jaxmask as jm
from benchmarks import command, jobs, oracle
from benchmarks.cases import Case
from benchmarks.checker import Result, judge
from benchmarks.programs import start
from benchmarks.report import machine

_CALLS = 8  # The first is not timed.

# The query, key and value of each step of one call.
Arrivals = tuple[Float[Array, "steps batch 1 _ dim"], ...]


class Setting(NamedTuple):
    capacity: int
    filled: int  # Halfway through the timed steps.
    window: int | None = None
    ring: bool = False
    page_size: int | None = None  # The pages are shuffled.
    storage: str | None = None
    documents: bool = False  # Whether the mask has ids too, all of one document.
    only_reads: bool = False  # One row and no append, as in the suite's decode-long.


class Sizes(NamedTuple):
    batch: int
    heads: int
    kv_heads: int
    dim: int
    dtype: str
    steps: int  # In one call.
    settings: tuple[Setting, ...]


class Row(NamedTuple):
    setting: Setting
    result: Result
    bytes_read: int
    temporary_bytes: int


_GPU_SETTINGS = (
    *(Setting(capacity, 4096) for capacity in (8192, 81920)),
    *(Setting(capacity, 4096, page_size=64) for capacity in (8192, 81920)),
    *(Setting(capacity, 4096, documents=True) for capacity in (8192, 81920)),
    Setting(81920, 65536),
    Setting(81920, 65536, storage="int8"),
    Setting(81920, 65536, window=1024),
    Setting(1024, 65536, window=1024, ring=True),
    *(Setting(131072, 120001, page_size=size, only_reads=True) for size in (None, 64, 16)),
    *(Setting(131072, 120001, storage=x, only_reads=True) for x in ("int8", "float8_e4m3fn")),
)
_CPU_SETTINGS = (
    *(Setting(capacity, 2048) for capacity in (4096, 40960)),
    *(Setting(capacity, 2048, page_size=64) for capacity in (4096, 40960)),
    *(Setting(capacity, 2048, documents=True) for capacity in (4096, 40960)),
    Setting(4096, 2048, page_size=16, storage="int8"),
    Setting(4096, 2048, only_reads=True),
    Setting(16384, 15000),
    Setting(16384, 15000, window=128),
    Setting(128, 15000, window=128, ring=True),
)
SIZES = {
    "gpu": Sizes(8, 32, 8, 128, "bfloat16", 100, _GPU_SETTINGS),
    "cpu": Sizes(4, 8, 4, 64, "float32", 32, _CPU_SETTINGS),
}


def main(argv: Sequence[str] | None = None) -> int:
    jobs.share_the_device()
    parser = argparse.ArgumentParser(prog="python -m benchmarks.cache", description=__doc__)
    jobs.add_flags(parser)
    args = parser.parse_args(argv)
    sizes = SIZES["gpu" if jax.default_backend() == "gpu" else "cpu"]
    print(
        f"{machine()}. Batch {sizes.batch}, {sizes.heads} query and {sizes.kv_heads} key heads of "
        f"{sizes.dim}, {sizes.dtype}, {sizes.steps} steps a call.\n"
        f"{'capacity':>9}{'filled':>9}  {'mask':<36}{'ms a step':>10}{'GB/s':>8}{'error':>9}"
        f"{'temporaries':>14}",
        flush=True,
    )
    work = {str(setting): functools.partial(prepare, sizes, setting) for setting in sizes.settings}
    right = 0
    for _, row in command.successes(jobs.run(work, args)):
        print(_line(row), flush=True)
        right += row.result.status == "ok"
    return 0 if right == len(work) else 1


def prepare(sizes: Sizes, setting: Setting) -> list[Callable[[], Row]]:
    mask = jm.sliding_window(setting.window) if setting.window else jm.causal()
    total = setting.filled + (0 if setting.only_reads else (_CALLS - 1) * sizes.steps // 2)
    sizes = sizes._replace(batch=1) if setting.only_reads else sizes
    last_step = _visible_part(sizes, setting, total)

    def decode(cache: jm.Cache, arrivals: Arrivals) -> tuple[jm.Cache, Array]:
        ids = cache.indices * (cache.lengths[:, None] < 0)  # Zeros that the compiler cannot see.

        def step(cache: jm.Cache, token: tuple[Array, ...]) -> tuple[jm.Cache, Array]:
            if setting.only_reads:  # The barrier keeps its planning in the loop.
                cache, query = jax.lax.optimization_barrier((cache, token[0]))
                return cache, cache.read(query, mask)
            out, cache = cache.attend(
                *token, mask & jm.segments(ids) if setting.documents else mask
            )
            return cache, out

        return jax.lax.scan(step, cache, arrivals)

    def error(outs: Array, want: tuple[oracle.Sample, ...]) -> Array:
        return oracle.errors(last_step, (outs[-1],), want, True)[0]

    draw = functools.partial(_draw, sizes, setting, total)
    cache, calls, want = jax.eval_shape(draw, jax.random.key(0))
    with ThreadPoolExecutor() as pool:
        drawing = start(pool, draw, jax.random.key(0), timed=False)
        program = jax.jit(decode, donate_argnums=0).lower(cache, calls[0]).compile()
        checking = start(pool, error, calls[0][0], want, timed=False)

    def measure() -> Row:
        cache, calls, want = jax.block_until_ready(drawing.result()(jax.random.key(0)))
        seconds = []
        for arrivals in calls:
            began = time.perf_counter()
            cache, outs = program(cache, arrivals)
            outs.block_until_ready()
            seconds.append(time.perf_counter() - began)
        result = judge({"output": float(checking.result()(outs, want))}, last_step)
        result.milliseconds["step"] = 1e3 * statistics.median(seconds[1:]) / sizes.steps
        read = _visible_part(sizes, setting, setting.filled).forward_bytes()
        read //= jnp.dtype(sizes.dtype).itemsize if setting.storage else 1
        return Row(setting, result, read, program.memory_analysis().temp_size_in_bytes)

    return [measure]


def _visible_part(sizes: Sizes, setting: Setting, length: int) -> Case:
    """A step at this length, as one query against only the keys that it sees."""
    seen = min(length, setting.window or length)
    shape = sizes.batch, seen, sizes.heads, sizes.kv_heads, sizes.dim
    return Case("step", *shape, sizes.dtype, causal=False, lengths=(seen,), decode=True)


def _draw(
    sizes: Sizes, setting: Setting, total: int, seed: Array
) -> tuple[jm.Cache, list[Arrivals], tuple[oracle.Sample, ...]]:
    """The cache before the first step, each call's tokens, and the last step's right output."""
    steps, last_step = _CALLS * sizes.steps, _visible_part(sizes, setting, total)
    shapes = [(steps, sizes.heads), (total, sizes.kv_heads), (total, sizes.kv_heads)]
    query, key, value = (
        jax.random.normal(seed, (sizes.batch, *shape, sizes.dim)).astype(sizes.dtype)
        for seed, shape in zip(jax.random.split(seed, 3), shapes, strict=True)
    )
    shape = sizes.batch, setting.capacity, sizes.kv_heads, sizes.dim, sizes.dtype
    if (size := setting.page_size) is None:
        cache = jm.KVCache.empty(*shape, ring=setting.ring, storage=setting.storage)
    else:
        pages = sizes.batch * -(-setting.capacity // size)
        cache = jm.PagedKVCache.empty(*shape, pages=pages, page_size=size, storage=setting.storage)
    if setting.storage:
        key, value = (_in_8_bits(x, setting.storage) for x in (key, value))
    held = total if setting.only_reads else total - steps
    cache = cache.append(key[:, :held], value[:, :held])
    if isinstance(cache, jm.PagedKVCache):
        cache = _shuffled(cache, seed)
    by_step = (jnp.moveaxis(x[:, -steps:, None], 1, 0) for x in (query, key, value))
    calls = list(zip(*(jnp.split(x, _CALLS) for x in by_step), strict=True))
    last, seen = query[:, -1:], slice(-last_step.tokens, None)
    return cache, calls, oracle.expected(last_step, (last, key[:, seen], value[:, seen], last))


def _in_8_bits(x: Array, storage: str) -> Array:
    """Numbers that the cache keeps exactly, so that the check is of the kernels alone."""
    most = 127 if storage == "int8" else 448
    scaled = (x.astype(jnp.float32) * (most + 1) / 4).clip(-most, most).astype(storage)
    exact = jax.lax.optimization_barrier(scaled).astype(x.dtype).at[..., 0].set(most)
    return exact / (32 if storage == "int8" else 128)


def _shuffled(cache: jm.PagedKVCache, seed: Array) -> jm.PagedKVCache:
    order = jax.random.permutation(seed, len(cache.key))
    table = jnp.where(cache.page_table < 0, -1, jnp.argsort(order)[cache.page_table])
    names = "key", "value", *("key_scales", "value_scales") * (cache.key_scales is not None)
    return replace(cache, page_table=table, **{x: getattr(cache, x)[order] for x in names})


def _line(row: Row) -> str:
    setting, result = row.setting, row.result
    mask = f"window {setting.window:,}" if setting.window else "causal"
    mask += ", documents" * setting.documents + f", pages of {setting.page_size}" * bool(
        setting.page_size
    )
    mask += f", {setting.storage}" * bool(setting.storage) + ", one row read" * setting.only_reads
    left = f"{setting.capacity:>9,}{setting.filled:>9,}  {mask + ', ring' * setting.ring:<36}"
    if result.status != "ok":
        return f"{left}{result.status}: {result.reason}"
    step = result.milliseconds["step"]
    return (
        f"{left}{step:>10.4f}{row.bytes_read / step / 1e6:>8,.1f}{result.errors['output']:>9.1e}"
        f"{row.temporary_bytes / 1e6:>11,.1f} MB"
    )


if __name__ == "__main__":
    sys.exit(main())
