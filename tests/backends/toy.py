"""A whole backend in one file. `pytest -p tests.backends.toy -k toy` runs the suite on it."""

from dataclasses import replace

import jax
import jax.numpy as jnp

from jaxmask._src.backends import reference, registry
from jaxmask._src.backends.correction import Correction, remainder_of
from jaxmask._src.backends.protocol import Backend, Normaliser, Passes
from jaxmask._src.planning.block_list import TileShape


class Toy(Backend):
    name, is_dense = "toy", True

    def why_not(self, request):
        return f"the toy needs at most 256 dims, got {request.dim}" if request.dim > 256 else None

    def forward_tile(self, platform, inputs):
        return TileShape(inputs.visibility.q_len, inputs.visibility.kv_len)

    def passes(self, platform, reproducible):
        return Passes(forward, backward, tangent, reference.score, unit)


def forward(inputs):
    out, lse, greatest = reference.attend(inputs)
    row_max = jnp.maximum(greatest if inputs.scoring.wants_max else lse, jnp.finfo(lse.dtype).min)
    correction = None
    if inputs.scoring.wants_correction:
        remainder = remainder_of(out.astype(jnp.float32), out.dtype)
        correction = Correction(remainder, jnp.full(lse.shape, -1, jnp.int32))
    return out, Normaliser(row_max, lse - row_max), correction


def backward(inputs, saved):
    mod = inputs.scoring.score_mod

    def attend(query, key, value, shifts):
        arrays = zip(mod.arrays if mod else (), shifts, strict=True)
        arrays = [x if shift is None else x + shift for x, shift in arrays]
        scoring = replace(inputs.scoring, score_mod=mod and mod.with_arrays(arrays))
        moved = inputs._replace(query=query, key=key, value=value, scoring=scoring)
        return reference.attend(moved)[:2]

    (_, lse), pull_back = jax.vjp(attend, inputs.query, inputs.key, inputs.value, saved.wanted)
    return pull_back((saved.d_out, jnp.zeros_like(lse) if saved.d_lse is None else saved.d_lse))


def tangent(inputs, given):
    def attend(query, key, value):
        return reference.attend(inputs._replace(query=query, key=key, value=value))[:2]

    return jax.jvp(attend, inputs[:3], given[:3])[1]


def unit(scoring):
    return jnp.ones((1, 1, 1), "float32")


def pytest_configure():
    registry.BACKENDS.append(Toy())
