"""Flax NNX modules on jaxmask's attention."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from flax.nnx.nn.dtypes import promote_dtype
from flax.typing import Initializer
from jax.typing import ArrayLike, DTypeLike
from jaxtyping import Array, Float

from jaxmask._src.backends.registry import Implementation
from jaxmask._src.cache.base import Cache, map_caches
from jaxmask._src.cache.kinds import empty_cache, kind_of
from jaxmask._src.cache.storage import fixed_dtype, of_any_dtype
from jaxmask._src.flax import closures, layer, serialization  # noqa: F401
from jaxmask._src.flax.bound_mask import frozen, mutable
from jaxmask._src.masks.arguments import Values
from jaxmask._src.masks.base import Mask
from jaxmask._src.scores.options import checked_softcap, switch

__all__ = ["MultiHeadAttention", "edit_caches"]


class MultiHeadAttention(nnx.MultiHeadAttention):
    """`flax.nnx.MultiHeadAttention` that takes a `Mask`, and decodes through a `Cache`.

    It has Flax's constructor arguments and parameter tree, so checkpoints load either way. The
    variables that an option is, or refers to, become part of its state, and train.

    Args:
        *args: As in Flax: `num_heads`, `in_features` and so on.
        mask: Applies to every call, together with any mask that the call brings.
        rotary: `rotary(x, positions)` turns the queries, and then the keys, before they meet. `x`
            is `(*batch, tokens, heads, dim)` and `positions` `(*batch, tokens)`. Or an `nnx.RoPE`.
        sinks: Whether to learn a sink for each head, as the parameter `sinks`.
        sinks_init: Makes the sinks' first values.
        self_attention: Says that `inputs_k` holds the queries' own tokens even where it is another
            array than `inputs_q`, as `valid`, `input_positions` and decoding need.
        keeps_memory: Makes it a cross-attention that, with `decode=True`, keeps the projections of
            `inputs_k` and `inputs_v` in its cache. Later calls then leave those two out.
        scale: See `jaxmask.attention`, as for the next four.
        softcap: A cap on the scores.
        score_fn: Modifies each score.
        reproducible: Whether gradients must be bitwise equal from run to run.
        implementation: The backend.
        **kwargs: As in Flax: `num_kv_heads`, `dtype`, `dropout_rate`, `rngs` and so on.

    >>> import jax.numpy as jnp, jaxmask as jm
    >>> layer = MultiHeadAttention(4, 32, mask=jm.sliding_window(3), rngs=nnx.Rngs(0))
    >>> layer(jnp.ones((1, 6, 32)), mask=jm.segments([[0, 0, 0, 0, 1, 1]])).shape
    (1, 6, 32)
    """

    def __init__(
        self,
        *args: Any,
        mask: Mask | ArrayLike | nnx.Variable[Array] | None = None,
        rotary: layer.Rotary | None = None,
        sinks: bool = False,
        sinks_init: Initializer = nnx.initializers.zeros,
        self_attention: bool = False,
        keeps_memory: bool = False,
        scale: float | nnx.Variable[Array] | None = None,
        softcap: float | None = None,
        score_fn: Callable[..., Array] | None = None,
        reproducible: bool = False,
        implementation: Implementation | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(*args, **kwargs)
        layer.refuse(layer.OWN, nnx.dot_product_attention, attention_fn=self.attention_fn)
        layer.check_rotary(rotary)
        self.mask = mask
        self.rotary, self.score_fn = rotary, score_fn
        self.scale, self.softcap = scale, checked_softcap(softcap)
        self.reproducible = reproducible
        self.self_attention = switch("self_attention", self_attention)
        self.keeps_memory = switch("keeps_memory", keeps_memory)
        self.implementation: Implementation | None = implementation
        self.cache: nnx.Cache[Cache] | None = nnx.data(None)
        self.sinks: nnx.Param[Array] | None = nnx.data(None)
        if switch("sinks", sinks):
            shape = (self.num_heads,)
            self.sinks = nnx.Param(sinks_init(kwargs["rngs"].params(), shape, self.param_dtype))

    def __getattribute__(self, name: str) -> Any:
        held = super().__getattribute__(name)
        return frozen(held) if name == "mask" else held

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "mask" and not isinstance(value, dataclasses.Field):
            value = nnx.data(
                value if isinstance(value, nnx.Pytree) else mutable(layer.bound_mask(value))
            )
        elif name in ("rotary", "score_fn") and callable(value):
            value = closures.held(value)
            value = nnx.data(value) if closures.has_state(value) else nnx.static(value)
        super().__setattr__(name, value)

    def __call__(  # pyright: ignore[reportIncompatibleMethodOverride]
        self,
        inputs_q: Float[Array, "*batch T features"],
        inputs_k: Float[Array, "*batch S kv_features"] | None = None,
        inputs_v: Float[Array, "*batch S kv_features"] | None = None,
        *,
        mask: Mask | ArrayLike | None = None,
        deterministic: bool | None = None,
        rngs: nnx.Rngs | nnx.RngStream | None = None,
        sow_weights: bool = False,
        decode: bool | None = None,
        is_causal: bool = False,
        out_sharding: Any = None,
        qkv_sharding: Any = None,
        input_positions: Values | None = None,
        valid: Values | None = None,
        bias: Float[ArrayLike, "..."] | None = None,
        parents: Values | None = None,
        memory_valid: Values | None = None,
    ) -> Float[Array, "*batch T out_features"]:
        """Attends from `inputs_q` to `inputs_k` and `inputs_v`, each defaulting to the one before.

        The arguments are Flax's, and these. `valid` is `(*batch, T)` and false for padding, which
        is hidden and takes no position. `input_positions` replace those that `rotary` gets. `bias`
        is added to the scores. Decoding takes any number of tokens a call, and is causal except
        for what the mask joins by `|` to a causal part, as in `causal() | prefix(n)`.

        `parents` makes the tokens a draft tree, as in `Cache.attend`. `memory_valid` is
        `(*batch, S)` and false for the padding of `inputs_k`, with which it is kept.
        """
        has_memory = inputs_k is not None
        inputs_k, inputs_v = layer.sources(inputs_q, inputs_k, inputs_v)
        if inputs_q.shape[-1] != self.in_features:
            raise ValueError(
                f"inputs_q must have shape (*batch, T, {self.in_features}), got {inputs_q.shape}."
            )
        decode = bool(self.decode if decode is None else decode)
        recalls = layer.recalls(self.keeps_memory, decode, has_memory, memory_valid)
        if decode and not recalls and self.cache is None:
            raise ValueError("decode=True needs a cache, and there is none: call init_cache first.")
        cache = self.cache.get_value() if decode and self.cache is not None else None

        operands = [self.query(inputs_q, out_sharding=qkv_sharding)]
        if has_memory or not recalls:
            operands.append(self.key(inputs_k, out_sharding=qkv_sharding))
            operands.append(self.value(inputs_v, out_sharding=qkv_sharding))
        if self.query_ln is not None and self.key_ln is not None:
            operands[:2] = (
                f(x) for f, x in zip((self.query_ln, self.key_ln), operands, strict=False)
            )

        options = closures.all_opened(layer.options_of(self) | {"sinks": self.sinks, "bias": bias})
        masks = options.pop("mask"), mask
        out, cache, weights = (layer.recall if recalls else layer.attend)(
            promote_dtype(tuple(operands), dtype=self.dtype),
            layer.joined(*masks, is_causal=is_causal, decode=decode and not recalls),
            options | self._dropout(deterministic, rngs),
            layer.Tokens(valid, input_positions, parents, memory_valid),
            is_cross=inputs_k is not inputs_q and not self.self_attention,
            cache=cache,
            with_weights=sow_weights,
        )
        if cache is not None and self.cache is not None:
            self.cache.set_value(cache)
        elif cache is not None:
            self.cache = nnx.Cache(cache)
        if weights is not None:
            self.sow(nnx.Intermediate, "attention_weights", weights.astype(out.dtype))
        return self.out(out, out_sharding=out_sharding)

    def init_cache(
        self,
        input_shape: Sequence[int],
        dtype: DTypeLike | None = None,
        *,
        ring: bool = False,
        keep_first: int = 0,
        pages: int | None = None,
        page_size: int = 64,
        storage: DTypeLike | None = None,
    ) -> None:
        """Makes `self.cache` empty, for inputs of at most `(*batch, capacity, features)`.

        The dtype must be that of the keys, and defaults to the module's. Without one it is the
        parameters', but 16 bits give way to wider keys in the first call. The options are those of
        `KVCache.empty` or, with `pages`, of `PagedKVCache.empty`.
        """
        if len(input_shape) < 2:
            raise ValueError(
                f"input_shape must be (*batch, capacity, features), got {input_shape}."
            )
        own = self.param_dtype if self.dtype is None else self.dtype
        sizes = tuple(input_shape[:-2]), input_shape[-2], self.num_kv_heads, self.head_dim
        cache = empty_cache(
            *sizes,
            own if dtype is None else dtype,
            ring=ring,
            keep_first=keep_first,
            pages=pages,
            page_size=page_size,
            storage=storage,
        )
        if dtype is None and self.dtype is None and jnp.dtype(own).itemsize < 4:
            cache = of_any_dtype(cache)  # The keys' dtype depends on the inputs' too.
        self.cache = nnx.Cache(dataclasses.replace(cache, is_memory=self.keeps_memory))

    def set_view(
        self,
        deterministic: bool | None = None,
        decode: bool | None = None,
        batch_size: int | Sequence[int] | None = None,
        max_length: int | None = None,
    ) -> None:
        """For `nnx.view`. With `decode=True` and both sizes, it gets a cache of those sizes.

        A cache that has them already is kept. Another is replaced by an empty one of its kind.
        """
        super().set_view(deterministic, decode)
        if not self.decode or self.keeps_memory or (batch_size is None and max_length is None):
            return
        if batch_size is None or max_length is None:
            raise ValueError(
                f"batch_size and max_length must be given together, got {batch_size} and "
                f"{max_length}."
            )
        shape = *(batch_size if isinstance(batch_size, Sequence) else [batch_size]), max_length
        layers, held = (
            self.query.kernel.shape[:-3],
            None if self.cache is None else self.cache.get_value(),
        )
        if held is not None and (*held.lengths.shape, held.capacity) == (*layers, *shape):
            return
        kind = {} if held is None else {"dtype": fixed_dtype(held), **kind_of(held)}
        self.init_cache((*shape, self.in_features), **kind)
        if layers and self.cache is not None:  # The module stands for scanned ones.
            one = self.cache.get_value()
            self.cache.set_value(jax.tree.map(lambda x: jax.lax.broadcast(x, layers), one))

    def _dropout(
        self, deterministic: bool | None, rngs: nnx.Rngs | nnx.RngStream | None
    ) -> dict[str, Any]:
        deterministic = self.deterministic if deterministic is None else deterministic
        if not self.dropout_rate or deterministic:
            return {}
        if deterministic is None:
            raise ValueError(
                f"deterministic must be True or False, in the call or the module, as dropout_rate "
                f"is {self.dropout_rate}, got None."
            )
        stream = self.rngs if rngs is None else rngs.dropout if isinstance(rngs, nnx.Rngs) else rngs
        if stream is None:
            raise ValueError("rngs must be given for dropout if keep_rngs=False, got None.")
        return layer.dropout_options(self.dropout_rate, stream(), self.broadcast_dropout)


def edit_caches(model: nnx.Module, edit: Callable[..., Cache], *others: nnx.Module) -> None:
    """Replaces every cache in `model` by `edit` of it, and of the same layer's in `others`.

    If `edit` raises for any of them, none is replaced.

    >>> layer = MultiHeadAttention(4, 32, rngs=nnx.Rngs(0))
    >>> layer.init_cache((1, 8, 32))
    >>> edit_caches(layer, lambda cache: cache.take([0, 0, 0]))
    >>> print(layer.cache.get_value().lengths)
    [0 0 0]
    """
    if not isinstance(model, nnx.Module) and callable(model):
        raise TypeError(f"model must be an NNX module, got {model!r}. It comes before edit.")
    nnx.update(model, map_caches(edit, *(nnx.state(x, nnx.Cache) for x in (model, *others))))
