"""`attention_fn`: jaxmask inside Flax's own modules."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike, DTypeLike
from jaxtyping import Array, Float

from jaxmask._call import as_mask
from jaxmask._flax import layer
from jaxmask._flax.attribute import Attribute
from jaxmask._masks.arbitrary import FromArray
from jaxmask._masks.base import Mask, call_repr
from jaxmask._masks.positional import causal
from jaxmask._masks.selection import Selection
from jaxmask._scene import Scene
from jaxmask._scores.options import checked_softcap

_OPTIONS = *layer.OPTIONS, "bias", "sinks", "rotary"


def attention_fn(mask: Mask | ArrayLike | None = None, **options: Any) -> Callable[..., Array]:
    """A hashable `attention_fn=` for Flax's own attention modules, NNX and Linen.

    Flax tells the function nothing of its cache. So one query with several keys and an array for a
    mask is taken as a step of decoding, at the last position that the array shows.

    Args:
        mask: Applies to every call, together with any mask that the module is called with.
        **options: `attention`'s `scale`, `softcap`, `bias`, `score_fn`, `sinks`, `reproducible`
            and `implementation`, and the modules' `rotary`. Dropout is the module's to set.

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
    return AttentionFunction(None if mask is None else as_mask(mask), options)


class AttentionFunction(Attribute):
    """Equal if built alike, so that a module made again is not traced again."""

    def __init__(self, mask: Mask | None, options: dict[str, Any]) -> None:
        super().__init__((mask, options))
        self._mask, self._options = mask, options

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
        force_fp32_for_softmax: bool = False,  # The softmax is in float32 either way.
        qk_attn_weights_einsum: Any = None,
        attn_weights_value_einsum: Any = None,
    ) -> Float[Array, "*batch T heads value_dim"]:
        layer.require_default("qk_attn_weights_einsum", qk_attn_weights_einsum, None, layer.FUSED)
        layer.require_default(
            "attn_weights_value_einsum", attn_weights_value_einsum, None, layer.FUSED
        )
        if isinstance(precision, lax.DotAlgorithm | lax.DotAlgorithmPreset):
            layer.require_default("precision", precision, None, "the products keep their input's")
        dtype = jnp.result_type(query, key, value) if dtype is None else dtype
        query, key, value = (jnp.asarray(x, dtype) for x in (query, key, value))

        options = dict(self._options)
        rotary = options.pop("rotary", None)
        if not deterministic:
            options |= layer.dropout_options(dropout_rate, dropout_rng, broadcast_dropout)
        passed = None if mask is None else as_mask(mask)
        if query.shape[-3] == 1 < key.shape[-3] and isinstance(passed, FromArray):
            layer.require_default(
                "input_positions", input_positions, None, "Flax's cache keeps no positions"
            )
            scene = Scene(key, value, layer.joined(self._mask), options)
            query, scene = _decoding(query, scene, passed, rotary)
        else:
            top_left = causal(align="top_left") if is_causal else None
            layer.require_same_tokens(query, key, input_positions=input_positions)
            query, key = layer.rotated(query, key, rotary, input_positions, None)
            scene = Scene(key, value, layer.joined(self._mask, passed, top_left), options)
        if bias is not None:
            own = scene.options.get("bias")
            scene = scene._replace(
                options=scene.options | {"bias": bias if own is None else own + bias}
            )
        if module is not None:
            _sow(module, scene.weights(query))
        return scene.attend(query)

    def __repr__(self) -> str:
        return call_repr("attention_fn", self._mask, **self._options)


def _decoding(
    query: Array, scene: Scene, filled: FromArray, rotary: layer.Rotary | None
) -> tuple[Array, Scene]:
    """Places the query at the last slot of Flax's cache that `filled` shows."""
    *batch, _, heads, _ = query.shape
    slots = jnp.arange(scene.key.shape[-3], dtype=jnp.int32)
    shown = filled.to_array(1, len(slots), batch=tuple(batch), heads=heads)
    position = jnp.where(shown, slots, 0).max((-3, -1)).reshape(*batch, 1)
    if rotary is not None:  # The cache holds its keys as they were projected.
        query = layer.rotate(rotary, query, position)
        scene = scene._replace(key=layer.rotate(rotary, scene.key, slots))
    keys = jnp.broadcast_to(slots, (*batch, len(slots)))
    scene = scene.selected(Selection(position, keys, position[..., 0] + 1))
    return query, scene.positioned(position, None, heads).within(filled)


def _sow(module: Any, weights: Array) -> None:
    from flax import nnx  # Loaded by now, as a module was passed.

    kind = nnx.Intermediate if isinstance(module, nnx.Module) else "intermediates"
    module.sow(kind, "attention_weights", weights)
