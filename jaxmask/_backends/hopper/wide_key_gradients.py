"""The backward kernel over keys for head dims above 128, at which dK alone fills a warpgroup.

Both consumers have the same 64 keys. The first computes the scores and dK, the second the weights'
gradient and dV, and each hands the other what it lacks.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array

from jaxmask._backends.hopper.buffers import Ring, finish_sending, matrices, send
from jaxmask._backends.hopper.fragments import (
    MATRIX,
    Ref,
    accumulator,
    product,
    transposed,
)
from jaxmask._backends.hopper.launch import launch, specialise
from jaxmask._backends.hopper.per_query import LEVEL, MINUS_DELTA
from jaxmask._backends.hopper.query_stream import QueryRings, QueryStream
from jaxmask._backends.hopper.scorer import Scorer
from jaxmask._backends.hopper.tile import TileMask, laid_out
from jaxmask._backends.hopper.tile_gradient import BackwardInputs, OperandGradients, TileGradient
from jaxmask._backends.hopper.work_order import WorkOrder
from jaxmask._planning.walk import Walk
from jaxmask._scores.scoring import Scoring


class _Scratch(NamedTuple):
    rings: QueryRings
    weights: Ring
    d_weights: Ring


def wide_key_gradients(
    inputs: BackwardInputs, walk: Walk, scoring: Scoring, operands: OperandGradients
) -> tuple[Array, Array]:
    k, v, tile = inputs.k, inputs.v, (1, *walk.shape[:2])
    order = WorkOrder(len(k), k.shape[2], k.shape[2], walk.row_tiles, last_tile_first=False)

    def body(inputs: BackwardInputs, walk: Walk, *refs: Any) -> None:
        stream = QueryStream(order.item(lax.axis_index("block")), inputs, walk, refs[-1].rings)
        kernel = _Kernel(stream, operands, *refs)
        specialise(stream.produce, kernel.consume)

    scratch = _Scratch(
        rings=QueryRings.of(inputs, walk.shape, stages=2),
        weights=Ring.of(matrices(tile, v.dtype, like=v.shape[3]), readers=1),
        d_weights=Ring.of(matrices(tile, jnp.float32), readers=1),
    )
    outputs = tuple(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in (k, v))
    run = launch(body, "jaxmask_wide_key_gradients", order.size, outputs, scratch)
    return run(inputs, walk, laid_out(scoring, walk.shape))


class _Kernel(NamedTuple):
    stream: QueryStream
    operands: OperandGradients
    scoring: Scoring
    dk: Ref
    dv: Ref
    scratch: _Scratch

    def consume(self, consumer: Array) -> None:
        stream, (rings, weights, d_weights) = self.stream, self.scratch
        scorer, steps = Scorer(self.scoring, stream.item.sequence), stream.steps()
        k, v = rings.own.contents(0)

        def total(step: Any, width: int, *read: Ring) -> Array:
            def accumulate(acc: Ref) -> Array:
                lax.fori_loop(0, steps, lambda i, _: step(acc, i), None)
                return acc[...]

            for ring in read:
                ring.release_all()
            rings.own.wait(0)
            return pl.run_scoped(accumulate, accumulator(width))

        @pl.when(consumer == 0)
        def _() -> None:
            dk = total(lambda *xs: self._add_dk(scorer, *xs), k.shape[1], rings.queries, d_weights)
            send(dk * scorer.scale, k, self.dk.at[stream.own_tokens])

        @pl.when(consumer == 1)
        def _() -> None:
            dv = total(self._add_dv, v.shape[1], rings.queries, weights)
            send(dv, v, self.dv.at[stream.own_tokens])

        finish_sending()

    def _add_dk(self, scorer: Scorer, dk: Ref, step: Array) -> None:
        stream, (rings, all_weights, d_weights) = self.stream, self.scratch
        (q, _, per_query), (k, _) = rings.queries.wait(step), stream.own(step)
        ticket = stream.ticket(step)
        tile = stream.tile(ticket, 0)
        mask = TileMask(stream.walk, tile, ticket[0])
        gradient = TileGradient(scorer, self.operands, 0, tile, per_query)
        level, minus_delta = gradient.field(LEVEL), gradient.field(MINUS_DELTA)
        is_shifted = gradient.is_shifted()

        weights, slopes = gradient.weigh(product(k, transposed(q)), mask, level, is_shifted)
        all_weights.store(step, weights)
        received = plgpu.load(*d_weights.wait(step), layout=MATRIX)
        d_scores = gradient.of_products(slopes, received + minus_delta, lambda: minus_delta)
        d_weights.release(step)
        plgpu.wgmma(dk, d_scores.astype(q.dtype), q)
        plgpu.wgmma_wait(0)
        rings.queries.release(step)

    def _add_dv(self, dv: Ref, step: Array) -> None:
        rings, weights, d_weights = self.scratch
        (_, d_out, _), (_, v) = rings.queries.wait(step), self.stream.own(step)
        d_weights.store(step, product(v, transposed(d_out)))
        plgpu.wgmma(dv, weights.wait(step)[0], d_out)
        plgpu.wgmma_wait(0)
        weights.release(step)
        rings.queries.release(step)
