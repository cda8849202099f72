"""Runs a score mod, a function of scalars, on a whole tile, and says when that cannot be done."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array

from jaxmask._src.backends.gpu.common import elementary
from jaxmask._src.backends.gpu.common.fragments import MATRIX, ROWS, Ref, matrix_of
from jaxmask._src.core.mesh import no_mesh
from jaxmask._src.core.sizes import INT_MAX
from jaxmask._src.scores.score_mod import Cut
from jaxmask._src.scores.untabling import untabled
from jaxmask._src.tracing.program import Program, Step, from_jaxpr


def _integer_power(x: Array, y: int) -> Array:
    power = functools.reduce(operator.mul, [x] * abs(y), jnp.ones_like(x))
    return power if y >= 0 else 1 / power


# These do nothing to a scalar. Under a mesh, derivatives hold sums over no axis.
_UNCHANGED = {"broadcast_in_dim", "reshape", "squeeze", "reduce_sum", "copy", "stop_gradient"}
# Mosaic GPU lacks these, or lacks them for bools, or has them accurate only near zero.
_REWRITTEN: dict[str, Callable[..., Array]] = {
    "add_any": lambda x, y: x + y,
    "logistic": lambda x: 1 / (1 + jnp.exp(-x)),
    "log1p": lambda x: jnp.log(1 + x),
    "expm1": lambda x: jnp.exp(x) - 1,
    "pow": elementary.power,
    "sin": elementary.sin,
    "cos": elementary.cos,
    "tan": lambda x: elementary.sin(x) / elementary.cos(x),
    "erf": elementary.erf,
    "erfc": lambda x: 1 - elementary.erf(x),
    "not": lambda x: x ^ (True if x.dtype == bool else -1),
}


def on_tile(function: Callable[..., Any], *arrays: Array) -> Any:
    """Applies `function` to each pair of tiles that have one shape. Constants stay scalars."""
    scalars = (jax.ShapeDtypeStruct((), x.dtype) for x in arrays)
    with jax.disable_jit():
        closed, like = jax.make_jaxpr(function, return_shape=True)(*scalars)
    return jax.tree.unflatten(jax.tree.structure(like), _replay(closed, *arrays))


def _replay(closed: Any, *args: Any) -> Sequence[Array]:
    program, captured = from_jaxpr(closed)
    return program(*args, *captured, run=_run_step)


def _run_step(step: Step, *args: Any) -> Sequence[Array]:
    name, params = step.primitive.name, dict(step.params)
    if name in _UNCHANGED:
        return args
    if "call_jaxpr" in params:  # A function with its own derivative, which is taken by now.
        return _replay(params["call_jaxpr"], *args)
    shape = max(map(jnp.shape, args), default=())
    typed = (jnp.asarray(x, atom.dtype) for x, atom in zip(args, step.inputs, strict=True))
    args = tuple(jnp.broadcast_to(x, shape) for x in typed)
    if name == "convert_element_type" and params["new_dtype"] == jnp.bool_:
        return [args[0] != 0]
    if name == "convert_element_type" and args[0].dtype == bool:
        return [jnp.where(args[0], *(jnp.full(shape, n, params["new_dtype"]) for n in (1, 0)))]
    if name == "integer_pow":
        return [_integer_power(args[0], params["y"])]
    return [_REWRITTEN[name](*args)] if name in _REWRITTEN else step.run(*args)


def with_slopes(
    function: Callable[..., Array], places: Sequence[int], *args: Array
) -> tuple[Array, Sequence[Array]]:
    """A scalar function's value, and its float32 derivatives by the arguments in `places`."""

    def of_chosen(*chosen: Array) -> Array:
        given = dict(zip(places, chosen, strict=True))
        return function(*(given.get(place, x) for place, x in enumerate(args)))

    value, pull_back = jax.vjp(of_chosen, *(args[place].astype(jnp.float32) for place in places))
    return value, pull_back(jnp.ones_like(value))


@functools.lru_cache(256)
def why_not_fusible(score_fn: Cut) -> str | None:
    """Finds out by lowering a small kernel that holds the function and its derivatives."""
    try:
        plan = untabled(score_fn.per_pair, score_fn.per_token)
    except NotImplementedError as error:
        return f"score_fn does more with an array than look entries up, or go by j - i ({error})"
    per_pair, picks = (plan.per_pair, plan.picks) if plan else (score_fn.per_pair, ())
    for table in (score_fn.tables[x.table - len(score_fn.operands)] for x in picks):
        if math.prod(table.shape) > INT_MAX or table.dtype in (jnp.int64, jnp.uint64):
            return f"score_fn reads {table.dtype} of {table.shape}, and the kernels count in int32"
    floats = [n for n, x in enumerate(per_pair.inputs) if jnp.issubdtype(x.dtype, jnp.floating)]

    def replay(program: Program, *args: Array) -> Array:
        typed = (x.astype(wanted.dtype) for x, wanted in zip(args, program.inputs, strict=False))
        return program(*typed)[0].astype(jnp.float32)

    def body(inputs: list[Ref], out: Ref) -> None:
        args = [plgpu.load(ref, layout=MATRIX, optimized=False) for ref in inputs]
        of_pair = functools.partial(with_slopes, functools.partial(replay, per_pair), floats)
        value, slopes = on_tile(of_pair, *args)
        entries = [on_tile(functools.partial(replay, x.entry), *args[1:]) for x in picks]
        out[...] = plgpu.layout_cast(sum([*slopes, *entries], value + matrix_of(0, 8)), MATRIX)

    def tile(dtype: Any) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((ROWS, 8), jnp.int32 if dtype == jnp.bool_ else dtype)

    options = plgpu.CompilerParams(approx_math=True)
    kernel = plgpu.kernel(body, out_type=tile(jnp.float32), compiler_params=options)
    try:
        with no_mesh():
            traced = jax.jit(kernel).trace([tile(x.dtype) for x in per_pair.inputs])
            traced.lower(lowering_platforms=("cuda",))
    except Exception as error:  # Mosaic GPU has no one type for what it cannot lower.
        cause = str(error).partition("\n")[0] or type(error).__name__
        return f"score_fn cannot be lowered into the kernels ({cause})"
    return None
