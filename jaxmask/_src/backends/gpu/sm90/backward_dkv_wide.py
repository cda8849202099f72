"""Backward dKV for head dims above 128, at which dK alone fills a warpgroup's registers.

Both consumers have the same 64 keys. The first computes the scores and dK, the second the weights'
gradient and dV, and each hands the other what it lacks.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array

from jaxmask._src.backends.gpu.common.fragments import MATRIX, Ref, matrices, transposed
from jaxmask._src.backends.gpu.common.launch import launch
from jaxmask._src.backends.gpu.common.layout import BackwardInputs, laid_out, output_like
from jaxmask._src.backends.gpu.common.query_stats import LEVEL, MINUS_DELTA
from jaxmask._src.backends.gpu.common.scorer import Scorer, needs_exact_math
from jaxmask._src.backends.gpu.common.tile_gradient import OperandGradients, TileGradient
from jaxmask._src.backends.gpu.common.tile_mask import TileMask
from jaxmask._src.backends.gpu.common.tile_scheduler import TileScheduler
from jaxmask._src.backends.gpu.sm90.halves import Halves
from jaxmask._src.backends.gpu.sm90.pipeline import Parcel, Pipeline, finish_sending, send_tokens
from jaxmask._src.backends.gpu.sm90.query_stream import QueryPipelines, QueryStream
from jaxmask._src.backends.gpu.sm90.tokens import Tokens
from jaxmask._src.backends.gpu.sm90.warpgroups import CONSUMERS, specialise
from jaxmask._src.backends.gpu.sm90.wgmma import accumulator, mma
from jaxmask._src.planning.block_list import BlockList
from jaxmask._src.scores.scoring import Scoring


class _Refs(NamedTuple):
    inputs: BackwardInputs
    block_list: BlockList
    scoring: Scoring
    dk: Ref
    dv: Ref
    pipelines: QueryPipelines
    weights: Pipeline
    d_weights: Pipeline
    halves: Halves | None


def backward_dkv_wide(
    inputs: BackwardInputs, block_list: BlockList, scoring: Scoring, operands: OperandGradients
) -> tuple[Array, Array]:
    k, v, shape = inputs.k, inputs.v, block_list.shape
    order, tile = TileScheduler.of(inputs.q, k, block_list), (1, shape.rows, shape.columns)
    refs = _Refs(
        inputs=inputs,
        block_list=block_list,
        scoring=laid_out(scoring, shape),
        dk=output_like(k),
        dv=output_like(v),
        pipelines=QueryPipelines.of(inputs, shape, stages=2 + order.is_halved),
        weights=Pipeline.of(matrices(tile, v.dtype), readers=1),
        d_weights=Pipeline.of(matrices(tile, jnp.float32), readers=1),
        halves=Halves.of(k),
    )

    def body(refs: _Refs) -> None:
        item = order.item(lax.axis_index("block"))
        stream = QueryStream(item, refs.inputs, refs.block_list, refs.pipelines)
        kernel = _Kernel(refs, stream, operands)
        specialise(kernel.produce, kernel.consume)

    grid = "jaxmask_backward_dkv_wide", order.size, CONSUMERS + 1
    exact = needs_exact_math(scoring, k.dtype)
    done = launch(body, refs, *grid, exact_math=exact, in_pairs=order.is_halved)
    return done.dk, done.dv


class _Kernel(NamedTuple):
    refs: _Refs
    stream: QueryStream
    operands: OperandGradients

    def produce(self) -> None:
        self.stream.load_own()
        self.stream.each_step(self.stream.load)

    def consume(self, consumer: Array) -> None:
        refs, stream = self.refs, self.stream
        scorer, (k, v) = Scorer(refs.scoring, stream.item.sequence), refs.pipelines.own.contents(0)

        @pl.when(consumer == 0)
        def _() -> None:
            dk = self._total(0, functools.partial(self._add_dk, scorer), refs.d_weights)
            send_tokens(Parcel(dk * scorer.scale, k, Tokens(refs.dk, *stream.own_tokens)))

        @pl.when(consumer == 1)
        def _() -> None:
            dv = self._total(1, self._add_dv, refs.weights)
            send_tokens(Parcel(dv, v, Tokens(refs.dv, *stream.own_tokens)))

        finish_sending()

    def _total(self, consumer: int, add: Callable[..., None], received: Pipeline) -> Array:
        """Calls `add(total, step, products)`. `products()` are of keys or of values, in full."""
        stream, halves, (own, queries, _) = self.stream, self.refs.halves, self.refs.pipelines
        steps = stream.steps()

        def multiply(step: Array) -> Array:
            return mma(stream.own(step)[consumer], transposed(queries.contents(step)[consumer]))

        def alone(total: Ref) -> Array:
            def advance(step: Array, _: None) -> None:
                queries.wait(step)
                add(total, step, functools.partial(multiply, step))

            lax.fori_loop(0, steps, advance, None)
            return total[...]

        def in_pairs(halves: Halves, total: Ref) -> Array:
            """Each part is sent a step early, as it is long on its way."""

            def send(step: Array) -> Array:

                @pl.when(step < steps)
                def _() -> None:
                    queries.wait(step)

                return halves.send(multiply(step), consumer, step)

            def advance(step: Array, part: Array) -> Array:
                whole, following = halves.whole(part, consumer, step), send(step + 1)
                add(total, step, lambda: whole)
                return following

            garbage = lax.fori_loop(0, steps, advance, send(jnp.int32(0)))
            halves.whole(garbage, consumer, steps)
            return total[...]

        queries.release_all()
        received.release_all()
        own.wait(0)
        accumulate = alone if halves is None else functools.partial(in_pairs, halves)
        return pl.run_scoped(accumulate, accumulator(own.buffers[consumer].shape[-1]))

    def _add_dk(self, scorer: Scorer, dk: Ref, step: Array, products: Callable[[], Array]) -> None:
        refs, stream = self.refs, self.stream
        (q, _, stats), visit = refs.pipelines.queries.contents(step), stream.visit(step)
        tile = stream.tile(visit, 0)
        mask = TileMask(refs.block_list, tile, visit.entry)
        gradient = TileGradient(scorer.loading(tile), self.operands, 0, tile, stats)
        level, minus_delta = gradient.stat(LEVEL), gradient.stat(MINUS_DELTA)
        is_shifted = gradient.is_shifted()

        weights, slopes = gradient.weigh(products(), mask, level, is_shifted)
        refs.weights.store(step, weights)
        received = plgpu.load(*refs.d_weights.wait(step), layout=MATRIX)
        d_scores = gradient.of_products(slopes, received + minus_delta, lambda: minus_delta)
        refs.d_weights.release(step)
        plgpu.wgmma(dk, d_scores.astype(q.dtype), q)
        plgpu.wgmma_wait(0)
        refs.pipelines.queries.release(step)

    def _add_dv(self, dv: Ref, step: Array, products: Callable[[], Array]) -> None:
        refs, (_, d_out, _) = self.refs, self.refs.pipelines.queries.contents(step)
        refs.d_weights.store(step, products())
        plgpu.wgmma(dv, plgpu.load(*refs.weights.wait(step), layout=MATRIX), d_out)
        plgpu.wgmma_wait(0)
        refs.weights.release(step)
        refs.pipelines.queries.release(step)
