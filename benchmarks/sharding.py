"""What sharding the tokens costs each device, read from programs compiled for simulated CPUs."""

import argparse
import sys
from collections.abc import Sequence

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec
from jaxtyping import Array

import jaxmask as jm
from benchmarks.traffic import traffic

_SHARDS, _HEADS, _KV_HEADS, _DIM, _WINDOW = (1, 2, 4, 8), 8, 2, 128, 1024


def cost(mask: jm.Mask, tokens: int, shards: int) -> tuple[int, int]:
    """The bytes that one device needs as temporaries, and receives, forward plus backward."""
    mesh = jax.make_mesh((shards,), ("tokens",), devices=jax.devices()[:shards])
    sharding = NamedSharding(mesh, PartitionSpec(None, "tokens"))
    q, kv = (
        jax.ShapeDtypeStruct((1, tokens, heads, _DIM), "float32", sharding=sharding)
        for heads in (_HEADS, _KV_HEADS)
    )

    def run(q: Array, k: Array, v: Array, d_out: Array) -> tuple[Array, ...]:
        out, pull_back = jax.vjp(lambda *operands: jm.attention(*operands, mask), q, k, v)
        return out, *pull_back(d_out)

    program = jax.jit(run).lower(q, kv, kv, q).compile()
    memory = program.memory_analysis()
    assert memory is not None
    return memory.temp_size_in_bytes, sum(traffic(program).values())


def live_tiles(positions: np.ndarray, shards: int) -> list[int]:
    """For each device, the tiles that its plans visit under a causal mask."""
    parts = np.split(positions, shards)
    x = jax.ShapeDtypeStruct((1, len(parts[0]), 1, _DIM), "float32")

    def in_block(queries: np.ndarray, keys: np.ndarray) -> int:
        report = jm.explain(x, x, x, jm.causal().with_positions(queries, keys))
        return (report.full_tiles or 0) + (report.partial_tiles or 0)

    return [sum(in_block(queries, keys) for keys in parts) for queries in parts]


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.sharding", description=__doc__)
    parser.add_argument("--tokens", type=int, default=65_536)
    tokens = parser.parse_args(argv).tokens
    if tokens < 1 or tokens % _SHARDS[-1]:
        parser.error(f"--tokens must be a positive multiple of {_SHARDS[-1]}, got {tokens}.")
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", _SHARDS[-1])

    heads = f"{_HEADS} query and {_KV_HEADS} key heads of {_DIM}"
    print(f"jax {jax.__version__}, {tokens:,} tokens, {heads}, float32")
    print(f"{'mask':<22}{'shards':>7}{'temporaries':>14}{'received':>12}", flush=True)
    for mask in (jm.causal(), jm.sliding_window(_WINDOW)):
        for shards in _SHARDS:
            temporaries, received = (n / 1e6 for n in cost(mask, tokens, shards))
            print(f"{mask!r:<22}{shards:>7}{temporaries:>11,.0f} MB{received:>9,.1f} MB")
    print("Live tiles under a causal mask, on the busiest device over the mean:")
    orders = {"in order": np.arange(tokens), "balanced": jm.balanced_positions(tokens, _SHARDS[-1])}
    for name, positions in orders.items():
        tiles = live_tiles(positions, _SHARDS[-1])
        print(f"{name}: {max(tiles) / np.mean(tiles):.2f}, with {sum(tiles):,} in all")
    return 0


if __name__ == "__main__":
    sys.exit(main())
