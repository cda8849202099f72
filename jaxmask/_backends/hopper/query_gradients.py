"""The backward kernel over queries: a consumer owns a tile of dQ, and sums it in a fixed order."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array

from jaxmask._backends.hopper.anchors import Anchors, drift
from jaxmask._backends.hopper.buffers import finish_sending, send, staging_for
from jaxmask._backends.hopper.fragments import (
    LANES,
    ROWS,
    Ref,
    accumulator,
    lane_sums,
    matrix_of,
    per_row_of,
    transposed,
)
from jaxmask._backends.hopper.launch import launch, specialise
from jaxmask._backends.hopper.per_query import FIELDS, LEVEL, MINUS_DELTA, FieldSources, delta
from jaxmask._backends.hopper.resident import KeyRings, Resident, Share
from jaxmask._backends.hopper.scorer import Scorer
from jaxmask._backends.hopper.tile import Tile, TileMask, laid_out, load_span
from jaxmask._backends.hopper.tile_gradient import BackwardInputs, OperandGradients, TileGradient
from jaxmask._backends.hopper.work_order import WorkOrder
from jaxmask._planning.walk import Walk, column_tile
from jaxmask._scores.scoring import Scoring


class _Scratch(NamedTuple):
    rings: KeyRings
    staging: Ref | None
    fields: Ref | None  # For each consumer, if it makes them.


def query_gradients(
    inputs: BackwardInputs,
    anchors: Anchors,
    walk: Walk,
    together: int,
    scoring: Scoring,
    operands: OperandGradients,
) -> tuple[Array, Array]:
    """Gives dQ and the `per_query` fields, which it makes if the inputs have only their sources.

    Fields made here serve tiles of 64 queries. `together` heads go through a tile side by side.
    """
    (q, k, v, _, per_query), (rows, columns) = inputs, walk.shape[:2]
    consumers, dims = rows // ROWS * together, k.shape[3] + v.shape[3]
    order = WorkOrder(
        len(q), q.shape[2] // together, k.shape[2], walk.row_tiles, last_tile_first=True
    )
    items_drawn = jax.new_ref(jnp.zeros(1, jnp.int32))
    makes_fields = isinstance(per_query, FieldSources)

    def own(inputs: BackwardInputs) -> tuple[Ref, ...]:
        return inputs.q, inputs.d_out, *(inputs.per_query.out if makes_fields else ())

    # Wide heads leave no room for a staging buffer, and the widest none for a second of values.
    room = (96 if makes_fields or dims > 384 else 128) << 10
    scratch = _Scratch(
        rings=KeyRings.of(own(inputs), k, v, columns, consumers, room),
        staging=staging_for(q, consumers, most=64) if dims <= 256 else None,
        fields=plgpu.SMEM((consumers, len(FIELDS), ROWS), jnp.float32) if makes_fields else None,
    )

    def body(inputs: BackwardInputs, anchors: Anchors, walk: Walk, *refs: Any) -> None:
        rings = refs[-1].rings
        by_head = anchors.indices, *(inputs.per_query.normaliser if makes_fields else ())
        block = Resident(order, items_drawn, own(inputs), *inputs[1:3], walk, rings, by_head)
        kernel = _Kernel(block, operands, inputs.per_query, anchors, *refs)
        specialise(block.produce, kernel.consume, consumers)

    outputs = jax.ShapeDtypeStruct(q.shape, q.dtype), per_query.fields if makes_fields else None
    blocks = order.resident_blocks
    run = launch(body, "jaxmask_query_gradients", blocks, outputs, scratch, consumers)
    dq, fields = run(inputs, anchors, walk, laid_out(scoring, walk.shape))
    return dq, fields if makes_fields else per_query


class _Kernel(NamedTuple):
    block: Resident
    operands: OperandGradients
    per_query: Ref | FieldSources
    anchors: Anchors
    scoring: Scoring
    dq: Ref
    fields: Ref | None
    scratch: _Scratch

    def consume(self, consumer: Array) -> None:
        self.block.consume(consumer, functools.partial(self._compute, consumer))

    def _fields_of(self, consumer: Array, share: Share, scorer: Scorer, is_loaded: Array) -> Ref:
        if not isinstance(self.per_query, FieldSources):
            return self.per_query.at[*share.where, :, share.rows]
        assert self.scratch.fields is not None and self.fields is not None
        made, (_, *d_out_and_out) = self.scratch.fields.at[consumer], self.block.own(consumer, 0)
        d_lse = self.per_query.begin(made, scorer, share.where, share.first_row, tile=ROWS)
        own_delta = lax.cond(is_loaded, lambda: delta(*d_out_and_out), lambda: per_row_of(0))
        made[MINUS_DELTA] = d_lse - own_delta
        plgpu.commit_smem()
        plgpu.copy_smem_to_gmem(made, self.fields.at[*share.where, :, share.rows])
        return made

    def _compute(self, consumer: Array, share: Share, first_step: Array, end: Array) -> None:
        walk, (own, _, keys, tickets, values) = self.block.walk, self.block.rings
        scorer, width = Scorer(self.scoring, share.sequence), walk.shape.columns
        span = load_span(walk.clauses[0], share.where, share.first_row)
        # The anchors are loaded early, to hide the waits, unless dQ leaves no registers for them.
        place = share.where, share.first_row
        found = self.anchors.find(*place) if self.dq.shape[3] <= 128 else None
        per_query = self._fields_of(consumer, share, scorer, is_loaded=end > first_step)
        correct = None if found is None else self.anchors.load(*place, found)
        staging = self.scratch.staging
        first_tile = Tile(share.where, share.first_row, jnp.int32(0), width)
        first = TileGradient(scorer, self.operands, 0, first_tile, per_query)
        level, minus_delta = first.field(LEVEL), first.field(MINUS_DELTA)
        is_shifted = first.is_shifted()

        def differentiate(step: Array, products: Ref, d_weights: Ref) -> Array:
            q, d_out, *_ = self.block.own(consumer, step)
            plgpu.wgmma(products, q, transposed(*keys.contents(step)))
            plgpu.wgmma(d_weights, d_out, transposed(*values.contents(step)))
            ticket = tickets[keys.slot(step)]
            tile = first_tile._replace(first_column=column_tile(ticket) * width)
            mask, gradient = TileMask(walk, tile, ticket, span), first._replace(tile=tile)
            finished = plgpu.wgmma_accumulator_load(products, wait_n=1)
            _, slopes = gradient.weigh(finished, mask, level, is_shifted)
            centred = d_weights[...] + minus_delta
            values.release(step)
            if staging is not None:
                own.release(0, when=step == end - 1)
            return gradient.of_products(slopes, centred, lambda: minus_delta)

        def accumulate(dq: Ref) -> tuple[Array, Array]:
            def add(step: Array, row_sums: Array) -> Array:
                (k,), _ = keys.wait(step), values.wait(step)
                accumulators = accumulator(width), accumulator(width)
                d_scores = pl.run_scoped(functools.partial(differentiate, step), *accumulators)
                rounded = d_scores.astype(k.dtype)
                plgpu.wgmma(dq, rounded, k)
                row_sums += lane_sums(drift(scorer, d_scores, rounded))
                plgpu.wgmma_wait(0)
                keys.release(step)
                return row_sums

            return lax.fori_loop(first_step, end, add, matrix_of(0, LANES)), dq[...]

        row_sums, dq = pl.run_scoped(accumulate, accumulator(self.dq.shape[3]))
        correct = correct or self.anchors.load(*place, self.anchors.find(*place))
        dq = correct(dq, row_sums.sum(axis=1)) * scorer.scale
        if staging is None:
            send(dq, own.buffers[0].at[0, consumer], self.dq.at[share.tokens])
            finish_sending()
            own.release(0)
        else:
            own.release(0, when=end == first_step)
            send(dq, staging.at[consumer], self.dq.at[share.tokens])
