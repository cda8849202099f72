"""All that an attention module does between its projections, without importing Flax."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, TypeAlias

import jax.numpy as jnp
from jaxtyping import Array, Float, Int32

from jaxmask._src.api.call import all_masks, as_flax_bias, as_flax_mask
from jaxmask._src.api.positioned_call import PositionedCall, count_real
from jaxmask._src.cache.attending import recalling, step
from jaxmask._src.cache.base import Cache
from jaxmask._src.cache.drafts import next_positions
from jaxmask._src.cache.kinds import empty_cache, kind_of
from jaxmask._src.cache.storage import ready_for, specs_after_write
from jaxmask._src.core.arrays import accumulator_dtype, default_promotion
from jaxmask._src.core.mesh import with_auto_axes
from jaxmask._src.core.modes import with_own_transfers
from jaxmask._src.core.refusal import refused
from jaxmask._src.flax import closures
from jaxmask._src.masks import arguments
from jaxmask._src.masks.base import Mask
from jaxmask._src.masks.lookahead import for_decoding
from jaxmask._src.masks.padding import padding
from jaxmask._src.masks.positional import causal
from jaxmask._src.scores.options import hoisted
from jaxmask._src.sharding.split import spec_of_result
from jaxmask._src.tracing.references import is_variable

# Takes the queries or the keys, and their positions.
Rotary: TypeAlias = Callable[
    [Float[Array, "*batch tokens heads dim"], Int32[Array, "*batch tokens"]],
    Float[Array, "*batch tokens heads dim"],
]

# The options of `attention` that a module or an `attention_fn` is made with.
OPTIONS = "scale", "softcap", "score_fn", "reproducible", "implementation"
# Why an argument of Flax's cannot be served.
OWN, FUSED = "this module is its own", "the products are fused with the softmax"
_IN_CROSS_ATTENTION = {
    "valid": "To pad a memory or its queries, pass mask=padding(kv_valid, q_valid=q_valid).",
    "input_positions": "A memory and its queries have no positions in common.",
    "decode": "To attend to a memory, use decode=False, or keeps_memory=True.",
}


class LayerResult(NamedTuple):
    out: Float[Array, "*batch T heads dim"]
    cache: Cache | None
    weights: Float[Array, "*batch heads T S"] | None


class Tokens(NamedTuple):
    """What a call says of its tokens."""

    valid: Any
    input_positions: Any
    parents: Any
    memory_valid: Any


def sources(inputs_q: Array, inputs_k: Array | None, inputs_v: Array | None) -> tuple[Array, Array]:
    """The inputs of the keys and of the values, each defaulting to the one before."""
    if inputs_k is None and inputs_v is not None:
        raise ValueError("inputs_k must be given if inputs_v is, got None.")
    inputs_k = inputs_q if inputs_k is None else inputs_k
    return inputs_k, inputs_k if inputs_v is None else inputs_v


def bound_mask(mask: Any) -> Any:
    """A constructor's `mask`, in the form that an NNX module keeps."""
    if mask is None or is_variable(mask):
        return mask
    return closures.held(as_flax_mask(mask))


def joined(*masks: Any, is_causal: bool = False, decode: bool = False) -> Mask:
    """Those of `masks` that are not None, all at once, with arrays read as Flax reads them."""
    top_left = causal(align="top_left") if is_causal else None
    given = [as_flax_mask(mask) for mask in (*masks, top_left) if mask is not None]
    if not decode:
        return all_masks(*given)
    return for_decoding(all_masks(*given)) if given else causal()


def refuse(reason: str, default: Any = None, **arguments: Any) -> None:
    """Raises for an argument of Flax's that is not its `default`."""
    for name, given in arguments.items():
        if given is not default:
            raise TypeError(f"{name} must not be given, as {reason}, got {given!r}.")


def require_same_tokens(query: Array, key: Array, is_cross: bool, **arguments: Any) -> None:
    """Equal lengths do not make the keys the queries' own tokens: only the caller can say that."""
    for name, given in arguments.items():
        if given is None:
            continue
        came = f"{query.shape[-3]} queries and {key.shape[-3]} keys"
        if is_cross:
            raise ValueError(
                f"{name} is for self-attention: expected inputs_k to be None or inputs_q itself, "
                f"got another array, with {came}. If they are the same tokens, pass one input, or "
                f"make jaxmask's module with self_attention=True. {_IN_CROSS_ATTENTION[name]}"
            )
        if query.shape[-3] != key.shape[-3]:
            raise ValueError(
                f"{name} is for queries and keys alike: expected as many of each, got {came}."
            )


def check_rotary(rotary: Any) -> None:
    if rotary is not None and not callable(rotary):
        raise TypeError(f"rotary must be a function of (x, positions) or None, got {rotary!r}.")


def options_of(module: Any) -> dict[str, Any]:
    return {name: getattr(module, name) for name in (*OPTIONS, "mask", "rotary", "precision")}


def dropout_options(rate: float, rng: Array | None, broadcast: bool) -> dict[str, Any]:
    return {"dropout_rate": rate, "dropout_rng": rng, "broadcast_dropout": broadcast}


@with_own_transfers
def attend(
    operands: Sequence[Array],
    mask: Mask,
    options: dict[str, Any],
    given: Tokens,
    *,
    is_cross: bool,
    cache: Cache | None,
    with_weights: bool,
) -> LayerResult:
    """Attention over projections, through `cache` if there is one. `options` include `rotary`."""
    (query, key, value), (valid, input_positions, parents, memory_valid) = operands, given
    mask = mask if memory_valid is None else mask & padding(memory_valid)
    *batch, tokens, heads, _ = query.shape
    require_same_tokens(query, key, is_cross, valid=valid, input_positions=input_positions)
    # One query and one key are a step of Flax's own decoding, wherever the key comes from.
    if (tokens, key.shape[-3]) != (1, 1):
        require_same_tokens(query, key, is_cross, decode=cache)
    options = options | {"bias": as_flax_bias(options["bias"])}

    if cache is None:
        refuse("a draft tree needs decode=True, and a cache", parents=parents)

    real, positions = arguments.valid_tokens(valid, (*batch, tokens)), None
    if cache is not None:
        cache = ready_for(cache, key)
        positions = next_positions(cache, real.values, parents)
    elif valid is not None:
        positions = count_real(real.values, jnp.zeros(batch, jnp.int32))
    query, key = rotated(query, key, options.pop("rotary"), input_positions, positions)

    def compute(
        query: Array, call: PositionedCall, cache: Cache | None, positions: Any, *tokens: Any
    ) -> LayerResult:
        if cache is not None:
            call, cache = step(cache, query, call, *tokens)
        elif positions is not None:
            call = call.positioned(positions, positions, heads)
        weights = _weights(call, query, cache) if with_weights else None
        return LayerResult(call.attend(query), cache, weights)

    def specs() -> Any:
        weights: Any = spec_of_result(query, key, of_pairs=True) if with_weights else None
        return LayerResult._make(
            [spec_of_result(query, key), specs_after_write(cache, parents), weights]
        )

    if positions is None:
        return compute(query, PositionedCall(key, value, mask, options), None, None)
    call = PositionedCall(key, value, mask, hoisted(options, query), real.unsound_rows())
    return with_auto_axes(compute, query, call, cache, positions, valid, parents, like=specs)


def recalls(keeps_memory: bool, decode: bool, has_memory: bool, memory_valid: Any) -> bool:
    """Whether a call is `recall`'s, and not `attend`'s."""
    if not has_memory:
        refuse("it goes with inputs_k, which is None", memory_valid=memory_valid)
    if keeps_memory and not (decode or has_memory):
        raise ValueError(
            "inputs_k must be given with keeps_memory=True and decode=False, got None."
        )
    return keeps_memory and decode


@with_own_transfers
def recall(
    operands: Sequence[Array],
    mask: Mask,
    options: dict[str, Any],
    given: Tokens,
    *,
    is_cross: bool,
    cache: Cache | None,
    with_weights: bool,
) -> LayerResult:
    """Cross-attention to the memory in `cache`. Keys and values among the operands replace that."""
    query, *new = operands
    options = options | {"bias": as_flax_bias(options["bias"])}
    own = {"rotary": options.pop("rotary"), **given._replace(memory_valid=None)._asdict()}
    refuse("a memory and its queries have no positions in common", **own)
    if new:
        *batch, tokens, kv_heads, dim = new[0].shape
        if cache is None or cache.lengths.shape != tuple(batch) or cache.capacity < tokens:
            kind = {} if cache is None else kind_of(cache)
            cache = empty_cache(tuple(batch), max(tokens, 1), kv_heads, dim, query.dtype, **kind)
        cache = replace(cache, is_memory=True).reset(True)
        cache = cache.append(new[0], new[1], given.memory_valid)
    missing = "inputs_k must be given in the first call that keeps a memory, got None."
    if (memory := cache) is None:
        raise ValueError(missing)
    is_missing = not new and refused((memory.appended == 0).all(), lambda: missing)

    def compute(query: Array, call: PositionedCall, memory: Cache) -> tuple[Array, Array | None]:
        call = recalling(memory, query, call)
        return call.attend(query), _at_indices(call, query, memory) if with_weights else None

    def specs() -> Any:
        weights = spec_of_result(query, query, of_pairs=True) if with_weights else None
        return spec_of_result(query, query), weights

    call = PositionedCall(None, None, mask, hoisted(options, query), is_missing)
    out, weights = with_auto_axes(compute, query, call, memory, like=specs)
    return LayerResult(out, memory, weights)


@default_promotion()
def _at_indices(call: PositionedCall, query: Array, memory: Cache) -> Array:
    """The weights with a column for each of the memory's tokens, as without a cache."""
    indices, beyond = memory.indices, memory.indices.shape[-1]
    nowhere = jnp.full((*indices.shape[:-1], memory.capacity), beyond, jnp.int32)
    places, slots = jnp.where(indices < 0, beyond, indices), jnp.arange(beyond, dtype=jnp.int32)
    slots = jnp.put_along_axis(nowhere, places, slots, -1, inplace=False, mode="drop")
    return jnp.take_along_axis(call.weights(query), slots[..., None, None, :], -1, "fill", 0)


def softmax_dtype(dtype: Any, force_fp32_for_softmax: bool) -> jnp.dtype:
    """That of Flax's weights, and so of its attention's output."""
    return accumulator_dtype(dtype) if force_fp32_for_softmax else jnp.dtype(dtype)


def rotated(
    query: Array, key: Array, rotary: Rotary | None, given: Any, counted: Array | None
) -> tuple[Array, Array]:
    """Applies `rotary` at the `given` positions, else the `counted` ones, else those of masks."""
    if rotary is None:
        if given is not None:
            raise ValueError("input_positions is for rotary=, and expected one, got None.")
        return query, key
    if given is not None:
        given = arguments.positions("input_positions", given)
        of_queries = of_keys = arguments.broadcast("input_positions", given, query.shape[:-2])
    elif counted is not None:
        of_queries = of_keys = jnp.maximum(counted, 0)
    else:
        of_keys = jnp.arange(kv_len := key.shape[-3], dtype=jnp.int32)
        of_queries = jnp.arange(kv_len - query.shape[-3], kv_len, dtype=jnp.int32)
    return rotate(rotary, query, of_queries), rotate(rotary, key, of_keys)


def rotate(rotary: Rotary, x: Array, positions: Array) -> Array:
    positions = jnp.broadcast_to(positions, x.shape[:-2])
    if closures.is_nnx(rotary, "RoPE"):
        # It takes one row of positions, for the second last axis.
        by_head = x.reshape(-1, *x.shape[-2:]).swapaxes(0, 1)
        result = rotary(by_head, positions.ravel()).swapaxes(0, 1).reshape(x.shape)
    else:
        result = rotary(x, positions)
    if (shape := getattr(result, "shape", type(result).__name__)) != x.shape:
        raise ValueError(f"rotary must keep its input's shape {x.shape}, got {shape}.")
    return result.astype(x.dtype)


def _weights(call: PositionedCall, query: Array, cache: Cache | None) -> Array:
    if cache is None:
        return call.weights(query)
    if cache.ring:
        raise ValueError("sow_weights must be False with a ring, whose keys are out of order.")
    return call.weights(query)[..., : cache.capacity]
