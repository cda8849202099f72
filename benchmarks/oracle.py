"""Checks a result against dense float32 attention, on a sample that is cheap at any length."""

import functools
import math

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Float32, Int32

from benchmarks.cases import Case

PARTS = ("output", "dq", "dk", "dv", "the gradient of the bias or table")
# On the norm of the error over the norm of the answer. Float32 leaves room for a GPU's tf32.
TOLERANCES = {"bfloat16": 1e-2, "float16": 2e-3, "float32": 1e-3}
DROPOUT_TOLERANCE = 2e-2  # On the statistics that stand in for it.

_QUERIES_PER_CHUNK = 512

Sample = Float32[Array, "picks T group dim"]


def expected(case: Case, operands: tuple[Array, ...]) -> tuple[Sample, ...]:
    """The output and, unless the case decodes, the gradients, on the sample. Nothing is dropped."""
    *qkv, cotangent = (_sample(case, x) for x in operands[:4])
    learned = [x.astype(jnp.float32) for x in operands[4:]]
    each = jax.vmap(functools.partial(_attend, case), (0,) * 5 + (None,) * len(learned))
    attend = functools.partial(each, *_picks(case))
    if case.decode:
        return (attend(*qkv),)
    out, pull_back = jax.vjp(attend, *qkv, *learned)
    gradients = pull_back(cotangent)
    return out, *gradients[:3], *(_last_group(case, x) for x in gradients[3:])


def expected_with_tangent(
    case: Case, operands: tuple[Array, ...], along: tuple[Array, ...]
) -> tuple[Sample, Sample]:
    """The output and its tangent, on the sample."""
    qkv, moves = ([_sample(case, x) for x in arrays[:3]] for arrays in (operands, along))
    each = jax.vmap(functools.partial(_attend, case))
    return jax.jvp(functools.partial(each, *_picks(case)), qkv, moves)


def errors(
    case: Case, got: tuple[Array, ...], want: tuple[Sample, ...], with_padding: bool | Array
) -> Float32[Array, " parts"]:
    """Each part's relative error on the sample; inf if it is not finite, in or out of it."""
    is_real = jnp.arange(case.queries) < case.row_lengths()[:, None]
    compared = (is_real | with_padding)[:, :, None, None] if case.lengths else True

    def error(part: int, got: Float[Array, "..."], want: Sample) -> Float32[Array, ""]:
        got = jnp.where(compared, got, 0) if part < 4 else got
        sample = _sample(case, got) if part < 4 else _last_group(case, got)
        size = jnp.sum(want**2)
        wrong = jnp.sqrt(jnp.sum((sample - want) ** 2) / size)
        if case.dropout:  # Libraries drop other pairs. The mean is known, and the output's noise.
            noise = abs(wrong - math.sqrt(case.dropout / (1 - case.dropout))) if part == 0 else 0
            wrong = jnp.maximum(abs(jnp.sum(sample * want) / size - 1), noise)
        return jnp.where(jnp.isfinite(got).all(), wrong, jnp.inf)

    return jnp.stack([error(n, *pair) for n, pair in enumerate(zip(got, want, strict=True))])


def _picks(case: Case) -> tuple[Int32[Array, " picks"], Int32[Array, " picks"]]:
    """The sample's rows and key heads: opposite corners, where a wrong stride or group shows."""
    if case.decode:  # Cheap enough for every row, and so for every length.
        return jnp.arange(case.batch), (jnp.arange(case.batch) - 1) % case.kv_heads
    if case.dropout or case.learned():  # For statistics, and for a sum over the batch.
        return jnp.arange(case.batch), jnp.full(case.batch, case.kv_heads - 1)
    return jnp.array([0, case.batch - 1]), jnp.array([case.kv_heads - 1, 0])


def _last_group(case: Case, x: Float[Array, "heads ..."]) -> Float32[Array, "group ..."]:
    return x[-(case.heads // case.kv_heads) :].astype(jnp.float32)


def _sample(case: Case, x: Float[Array, "batch T heads dim"]) -> Sample:
    rows, key_heads = _picks(case)
    groups = x.reshape(*x.shape[:2], case.kv_heads, -1, case.dim)
    return groups[rows, :, key_heads].astype(jnp.float32)


def _attend(
    case: Case,
    row: Int32[Array, ""],
    key_head: Int32[Array, ""],
    query: Float32[Array, "T group dim"],
    key: Float32[Array, "S 1 dim"],
    value: Float32[Array, "S 1 dim"],
    *learned: Float32[Array, "heads ..."],
) -> Float32[Array, "T group dim"]:
    tokens, group = jnp.arange(case.kv_tokens), query.shape[1]
    head_indices = key_head * group + jnp.arange(group)[:, None]

    @jax.checkpoint  # So that the backward pass too holds one chunk's scores at a time.
    def one_query(item: tuple[Array, Array]) -> Float32[Array, "group dim"]:
        index, heads = item
        scores = jnp.matmul(heads, key[:, 0].T, precision="highest") / math.sqrt(case.dim)
        scores = case.changed_scores(scores, head_indices, index, tokens)
        scores += sum(case.added(x, head_indices, index, tokens) for x in learned)
        seen = case.visible(row, index, tokens)
        weights = jax.nn.softmax(jnp.where(seen, scores, -1e30)) * seen
        return jnp.matmul(weights, value[:, 0], precision="highest")

    chunk = min(_QUERIES_PER_CHUNK, case.queries)
    return jax.lax.map(one_query, (jnp.arange(case.queries), query), batch_size=chunk)
