"""What `precision` and `jax.default_matmul_precision` ask of a product."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

_PRESET = lax.DotAlgorithmPreset
# Below "highest", a GPU multiplies float32 as TF32.
_BITS = {
    **dict.fromkeys([None, lax.Precision.DEFAULT, lax.Precision.HIGH, _PRESET.DEFAULT], 11),
    _PRESET.BF16_BF16_F32_X3: 16,
    _PRESET.TF32_TF32_F32_X3: 22,
    **dict.fromkeys([_PRESET.BF16_BF16_F32_X6, _PRESET.BF16_BF16_F32_X9, _PRESET.F32_F32_F32], 24),
    lax.Precision.HIGHEST: 24,
    _PRESET.F64_F64_F64: 53,
}


def wanted_bits(precision: Any, dtype: jnp.dtype) -> int:
    """How many significant bits of its operands a product must keep, of those that they have."""
    try:
        bits = _bits(_hashable(precision), jax.config.jax_default_matmul_precision)
    except (TypeError, ValueError) as error:
        raise ValueError(
            "precision must be None, a name such as 'highest', a lax.Precision, a pair of those "
            f"or a dot algorithm, got {precision!r}."
        ) from error
    if bits > 24 and dtype != jnp.float64:
        given = jax.config.jax_default_matmul_precision if precision is None else precision
        raise ValueError(f"precision {given} needs float64 operands, got {dtype}.")
    return min(bits, jnp.finfo(dtype).nmant + 1)


def _hashable(precision: Any) -> Any:
    return tuple(precision) if isinstance(precision, list) else precision


@functools.cache
def _bits(precision: Any, _default: Any) -> int:
    """JAX reads the argument, or else the default."""
    x = jax.ShapeDtypeStruct((1,), jnp.float32)
    (product,) = jax.make_jaxpr(functools.partial(lax.dot, precision=precision))(x, x).eqns
    read = product.params["precision"]
    if isinstance(read, lax.DotAlgorithm):
        if jnp.dtype(read.accumulation_type) == jnp.float64:
            return 53
        left, right = (jnp.finfo(kind).nmant + 1 for kind in read[:2])
        return min(max(left * read.lhs_component_count, right * read.rhs_component_count), 24)
    # The presets that are not listed take operands of at most 16 bits, in one pass.
    return max(_BITS.get(side, 11) for side in (read if type(read) is tuple else [read]))
