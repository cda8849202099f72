"""Refuses the derivatives that the fast backends lack, before JAX fails less clearly.

Both modes begin alike, with a linear function of tangents. Forward mode then evaluates that, and
reverse mode transposes it. So a refusal is an identity that does only one of the two.
"""

import functools
from collections.abc import Callable
from typing import Any, NoReturn, TypeAlias

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

Rule: TypeAlias = Callable[..., Any]


def _refuse(what: str, *_: Any) -> NoReturn:
    raise NotImplementedError(
        f'jaxmask\'s kernels and "blockwise" do not have {what}. Pass implementation="reference", '
        "which has derivatives of every mode and order, and takes quadratic memory."
    )


_no_forward_mode = functools.partial(_refuse, "forward-mode derivatives (jvp, jacfwd, linearize)")
_no_second_order = functools.partial(_refuse, "this second derivative")


def _identity(
    name: str, evaluate: Rule = lambda x: x, transpose: Rule = lambda x: x, jvp: Rule | None = None
) -> Rule:
    primitive = Primitive(name)
    primitive.def_abstract_eval(lambda x: x)
    primitive.def_impl(evaluate)
    mlir.register_lowering(primitive, lambda _, x: [evaluate(x)])
    batching.primitive_batchers[primitive] = lambda x, axis: (primitive.bind(evaluate(*x)), *axis)
    ad.deflinear2(primitive, lambda cotangent, _: [transpose(cotangent)])
    if jvp is not None:
        ad.primitive_jvps[primitive] = lambda primals, tangents: (*primals, jvp(*tangents))
    return functools.partial(
        jax.tree.map, lambda x: primitive.bind(x) if jnp.issubdtype(x.dtype, jnp.floating) else x
    )


# These three take and give any tree of arrays.
reverse_mode_only = _identity("reverse_mode_only", jvp=_identity("transposed", _no_forward_mode))
_not_differentiable = _identity("not_differentiable", jvp=_no_second_order)
_not_transposable = _identity("not_transposable", transpose=_no_second_order)


def guarded(run_pass: Rule, has_forward_mode: bool) -> Rule:
    """Only a second derivative differentiates a pass. JAX cannot reverse its loops."""
    if not has_forward_mode:
        return lambda *args: run_pass(*_not_differentiable(args))
    forward_only = jax.custom_jvp(lambda *args: run_pass(*args))

    @forward_only.defjvp
    def _(primals: Any, tangents: Any) -> Any:
        return run_pass(*primals), _not_transposable(jax.jvp(run_pass, primals, tangents)[1])

    return forward_only
