"""`attention_fn`: jaxmask inside Flax's own modules."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike
from jaxtyping import Array, Float, Int32

from jaxmask._src.api.call import as_flax_bias, as_flax_mask
from jaxmask._src.api.positioned_call import PositionedCall
from jaxmask._src.core.arrays import is_traced
from jaxmask._src.flax import closures, layer
from jaxmask._src.flax.attribute import Attribute
from jaxmask._src.flax.caller import calling_module
from jaxmask._src.masks.base import Mask
from jaxmask._src.masks.printing import call_repr
from jaxmask._src.masks.selection import Selection
from jaxmask._src.scores.options import checked_softcap

_OPTIONS = *layer.OPTIONS, "bias", "sinks", "rotary"


def attention_fn(mask: Mask | ArrayLike | None = None, **options: Any) -> Callable[..., Array]:
    """A hashable `attention_fn=` for Flax's own attention modules, NNX and Linen.

    Under the module's `decode=True`, the query has the position of its slot in Flax's cache. In
    NNX, the variables that an option is, or refers to, become part of the module's state.

    Args:
        mask: Applies to every call, together with any mask that the module is called with.
        **options: `attention`'s `scale`, `softcap`, `bias`, `score_fn`, `sinks`, `reproducible`
            and `implementation`, and the modules' `rotary`. Dropout and precision are the module's.

    >>> import jaxmask as jm
    >>> from flax import nnx
    >>> local = jm.attention_fn(jm.sliding_window(3))
    >>> layer = nnx.MultiHeadAttention(2, 8, attention_fn=local, decode=False, rngs=nnx.Rngs(0))
    >>> layer(jnp.ones((1, 6, 8))).shape
    (1, 6, 8)
    """
    if unknown := sorted(options.keys() - _OPTIONS):
        raise TypeError(f"attention_fn takes the options {', '.join(_OPTIONS)}, got {unknown[0]}.")
    checked_softcap(options.get("softcap"))
    layer.check_rotary(options.get("rotary"))
    held = {"mask": layer.bound_mask(mask)} | {n: closures.held(x) for n, x in options.items()}
    if not closures.has_state(held):
        return AttentionFunction(held)
    from flax import nnx  # Loaded by now, as it has variables.

    return nnx.register_data_type(WithState)(held)


class AttentionFunction(Attribute):
    """Equal if built alike, so that a module made again is not traced again."""

    # Linen passes only the arguments that are named here.
    def __call__(
        self,
        query: Float[Array, "*batch T heads dim"],
        key: Float[Array, "*batch S kv_heads dim"],
        value: Float[Array, "*batch S kv_heads value_dim"],
        bias: Array | None = None,
        mask: Mask | Array | None = None,
        broadcast_dropout: bool = True,
        dropout_rng: Array | None = None,
        dropout_rate: float = 0.0,
        deterministic: bool = False,
        dtype: DTypeLike | None = None,
        precision: Any = None,
        module: Any = None,
        *,
        is_causal: bool = False,
        input_positions: Array | None = None,
        force_fp32_for_softmax: bool = False,  # It changes only the results' dtype.
        qk_attn_weights_einsum: Any = None,
        attn_weights_value_einsum: Any = None,
    ) -> Float[Array, "*batch T heads value_dim"]:
        layer.refuse(layer.FUSED, qk_attn_weights_einsum=qk_attn_weights_einsum)
        layer.refuse(layer.FUSED, attn_weights_value_einsum=attn_weights_value_einsum)
        dtype = jnp.result_type(query, key, value) if dtype is None else dtype
        query, key, value = (jnp.asarray(x, dtype) for x in (query, key, value))

        options = closures.all_opened(self.tree) | {"precision": precision}
        bound, rotary = options.pop("mask"), options.pop("rotary", None)
        options["bias"] = as_flax_bias(options.get("bias"))
        if not deterministic:
            options |= layer.dropout_options(dropout_rate, dropout_rng, broadcast_dropout)
        caller, is_one_query = calling_module(), query.shape[-3] == 1 < key.shape[-3]
        if caller is not None and caller.is_nnx and isinstance(self, WithState):
            _require_held_by(caller.module, self)
        if caller is not None and not caller.is_nnx:
            closures.make_linen_parameters(caller.module, options.get("score_fn"), dtype)
        if caller is None and is_one_query and not isinstance(mask, Mask | None):
            placed = {"mask": bound, "rotary": rotary, "score_fn": options.get("score_fn")}
            _require_no_position(placed | {"is_causal": is_causal or None})
        if caller is not None and caller.slot is not None and is_one_query:
            layer.refuse("Flax's cache keeps no positions", input_positions=input_positions)
            call = PositionedCall(key, value, layer.joined(bound), options)
            query, call = _decoding(query, call, caller.slot, rotary)
            call = call.within(as_flax_mask(mask))
        else:
            is_cross = caller is not None and caller.is_cross
            layer.require_same_tokens(query, key, is_cross, input_positions=input_positions)
            query, key = layer.rotated(query, key, rotary, input_positions, None)
            mask = layer.joined(bound, mask, is_causal=is_causal)
            call = PositionedCall(key, value, mask, options)
        if (own := call.options["bias"]) is not None:  # In a step, it has just the step's entries.
            bias = own.bias if bias is None else own.bias + bias
        call = call._replace(options=call.options | {"bias": as_flax_bias(bias)})
        dtype = layer.softmax_dtype(query.dtype, force_fp32_for_softmax)
        if module is not None:
            _sow(module, call.weights(query).astype(dtype))
        return call.attend(query).astype(dtype)

    def __repr__(self) -> str:
        options = dict(self.tree)
        return call_repr("attention_fn", options.pop("mask"), **options)


@jax.tree_util.register_pytree_with_keys_class
class WithState(AttentionFunction):
    """A pytree of the options that have NNX variables, which Flax's module then keeps as data."""

    def __init__(self, options: dict[str, Any], rest: Attribute | None = None) -> None:
        if rest is None:
            rest = Attribute({n: x for n, x in options.items() if not closures.has_state(x)})
        super().__init__(options | rest.tree)
        self._rest = rest

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, Any]], Any]:
        names = tuple(sorted(self.tree.keys() - self._rest.tree.keys()))
        children = [(jax.tree_util.GetAttrKey(name), self.tree[name]) for name in names]
        return children, (names, self._rest)

    @classmethod
    def tree_unflatten(cls, static: Any, children: Any) -> "WithState":
        names, rest = static
        return cls(dict(zip(names, children, strict=True)), rest)


def _require_held_by(module: Any, function: WithState) -> None:
    if not closures.has_state(module.attention_fn):
        name = next(name for name, x in function.tree.items() if closures.has_state(x))
        raise TypeError(
            f"attention_fn's {name} has a variable, which would neither train nor stay current: "
            "expected the module's attention_fn= to be the result of jaxmask.attention_fn itself, "
            f"got a {type(module.attention_fn).__name__} around it. Drop that wrapper, or make it "
            "an nnx.Module."
        )


def _require_no_position(options: dict[str, Any]) -> None:
    if needing := [name for name, option in options.items() if option is not None]:
        raise ValueError(
            f"attention_fn's {needing[0]} needs the query's position, and got one query with an "
            "array for a mask, which may or may not be a step of decoding. Let Flax's own module "
            "call it, with no JAX transform in between. Or decode through a KVCache; or, if this "
            "is no step, pass from_array(mask)."
        )


def _decoding(
    query: Array, call: PositionedCall, slot: Int32[Array, ""], rotary: layer.Rotary | None
) -> tuple[Array, PositionedCall]:
    """Places the query at its slot of Flax's cache."""
    *batch, _, heads, _ = query.shape
    slots = jnp.arange(call.key.shape[-3], dtype=jnp.int32)
    if not is_traced(slot) and slot >= len(slots):  # Flax has overwritten its last token.
        raise ValueError(
            f"Flax's cache got token number {slot + 1}: expected at most its length, {len(slots)}."
        )
    position = jnp.broadcast_to(slot, (*batch, 1))
    if rotary is not None:  # The cache holds its keys as they were projected.
        query = layer.rotate(rotary, query, position)
        call = call._replace(key=layer.rotate(rotary, call.key, slots))
    keys = jnp.broadcast_to(slots, (*batch, len(slots)))
    call = call._replace(failed=position[..., 0] >= len(slots))
    call = call.selected(Selection(position, keys, position[..., 0] + 1))
    return query, call.positioned(position, None, heads)


def _sow(module: Any, weights: Array) -> None:
    from flax import nnx  # Loaded by now, as a module was passed.

    kind = nnx.Intermediate if isinstance(module, nnx.Module) else "intermediates"
    module.sow(kind, "attention_weights", weights)
