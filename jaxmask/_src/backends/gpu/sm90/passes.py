"""Hopper's passes, for heads of any size."""

import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxmask._src.backends.blockwise import algorithms, any_order
from jaxmask._src.backends.gpu.common.scorer import unit_of_maxes
from jaxmask._src.backends.gpu.common.support import WIDEST_HEAD, is_halved
from jaxmask._src.backends.gpu.common.table_passes import with_tables
from jaxmask._src.backends.gpu.sm90.backward import backward
from jaxmask._src.backends.gpu.sm90.forward import forward
from jaxmask._src.backends.gpu.sm90.scores import score
from jaxmask._src.backends.gpu.sm90.tangent import tangent
from jaxmask._src.backends.protocol import (
    Attended,
    BackwardArgs,
    Gradients,
    Inputs,
    Passes,
    Scores,
    TangentArgs,
    Tangents,
)
from jaxmask._src.core.arrays import pad_axis, round_up


def passes(reproducible: bool) -> Passes:
    gradients = functools.partial(_backward, reproducible)
    kernels = with_tables(Passes(_forward, gradients, tangent, _score, unit_of_maxes))

    def either_tangent(inputs: Inputs, given: TangentArgs) -> Tangents:
        if not _is_halved(inputs):
            return kernels.tangent(inputs, given)
        out, normaliser, _ = given.attended  # The kernel has no room for `Halves`.
        in_scores = normaliser._replace(row_max=normaliser.row_max * unit_of_maxes(inputs.scoring))
        return any_order.tangent("gpu", inputs, given._replace(attended=(out, in_scores, None)))

    return kernels._replace(tangent=either_tangent)


def _is_halved(inputs: Inputs) -> bool:
    return any(is_halved(x.shape[3]) for x in jax.tree.leaves(inputs[:3]))


def _aligned(inputs: Inputs) -> Inputs:
    """Copies move 8 dims at once. Two blocks that share a head share its values too, evenly."""

    def padded(x: Array) -> Array:
        halved = round_up(max(x.shape[3], WIDEST_HEAD + 1), 64)
        return pad_axis(x, 3, halved if _is_halved(inputs) else round_up(x.shape[3], 8))

    return Inputs._make([*map(padded, inputs[:3]), *inputs[3:]])


def _forward(inputs: Inputs) -> Attended:
    results, dim = forward(_aligned(inputs)), inputs.value.shape[3]
    return jax.tree.map(lambda x: x[..., :dim] if jnp.ndim(x) == 4 else x, results)


def _backward(reproducible: bool, inputs: Inputs, saved: BackwardArgs) -> Gradients:
    assert saved.correction is not None
    aligned, like_values = _aligned(inputs), (saved.out, saved.d_out, saved.correction.remainder)
    out, d_out, remainder = (pad_axis(x, 3, aligned.value.shape[3]) for x in like_values)
    correction = saved.correction._replace(remainder=remainder)
    saved = saved._replace(out=out, d_out=d_out, correction=correction)
    *padded, d_arrays = backward(aligned, saved, reproducible=reproducible)
    dq, dk, dv = (d[..., : x.shape[3]] for d, x in zip(padded, inputs[:3], strict=True))
    return dq, dk, dv, d_arrays


def _score(fill: float, inputs: Inputs) -> Scores:
    return algorithms.score("gpu", fill, inputs) if _is_halved(inputs) else score(fill, inputs)
