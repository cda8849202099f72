"""The forward kernel: a consumer has 64 queries, and takes their keys a tile at a time."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array

from jaxmask._src.backends.gpu.common import layout, support
from jaxmask._src.backends.gpu.common.fragments import ROWS, Ref, matrix_of, transposed
from jaxmask._src.backends.gpu.common.launch import launch
from jaxmask._src.backends.gpu.common.padding import Padding
from jaxmask._src.backends.gpu.common.scorer import Scorer, needs_exact_math
from jaxmask._src.backends.gpu.common.softmax import Finished, OnlineSoftmax, weight_of_max
from jaxmask._src.backends.gpu.common.support import MOST_DECODED_QUERIES
from jaxmask._src.backends.gpu.common.tile import Tile
from jaxmask._src.backends.gpu.common.tile_mask import TileMask, load_span
from jaxmask._src.backends.gpu.common.tile_scheduler import TileScheduler
from jaxmask._src.backends.gpu.sm90.decode import decode
from jaxmask._src.backends.gpu.sm90.halves import Halves, joined
from jaxmask._src.backends.gpu.sm90.key_stream import KeyStream, Steps
from jaxmask._src.backends.gpu.sm90.persistent import ItemQueue, PersistentScheduler, Share
from jaxmask._src.backends.gpu.sm90.pipeline import Parcel, send_tokens, staging_for
from jaxmask._src.backends.gpu.sm90.tiles import Kind, Options, forward_tile
from jaxmask._src.backends.gpu.sm90.tokens import Tokens
from jaxmask._src.backends.gpu.sm90.warpgroups import clearing
from jaxmask._src.backends.gpu.sm90.wgmma import accumulator
from jaxmask._src.backends.protocol import Attended, Inputs
from jaxmask._src.planning.block_list import BlockList, column_tile
from jaxmask._src.scores.scoring import Scoring


class _Refs(NamedTuple):
    q: Ref
    queue: ItemQueue
    stream: KeyStream
    block_list: BlockList
    padding: Padding | None
    scoring: Scoring
    results: Ref  # As `Attended`, but with `(batch, heads, T)` for a number a query.
    staging: tuple[Ref, ...]  # For the output, and perhaps for its remainder.
    meeting: Ref
    halves: Halves | None


def forward(inputs: Inputs) -> Attended:
    q, k, v, visibility, scoring = inputs
    (batch, q_len, heads, _), kv_heads = q.shape, k.shape[2]
    if q_len <= MOST_DECODED_QUERIES:
        return decode(inputs)
    dim, value_dim = dims = support.width(k.shape[3]), support.width(v.shape[3])
    kind = Kind.of(visibility, heads // kv_heads, Options.of(scoring))
    shape, together = forward_tile(max(dim, value_dim), kind)
    block_list, consumers = visibility.block_list(shape), shape.rows // ROWS * together
    order, halves = TileScheduler.of(q, k, block_list, together), Halves.of(q)

    out: Any = jax.ShapeDtypeStruct((*q.shape[:3], v.shape[3]), q.dtype)
    results = layout.attended_like(out, (batch, heads, block_list.row_tiles * shape.rows), scoring)
    sent = (out, out.update(dtype=jnp.int8)) if scoring.wants_correction else (out,)
    # Wide heads leave less room.
    most = 0 if halves else 128 if value_dim <= 128 else 128 // len(sent)
    stream = KeyStream.of(k, v, shape.columns, dims, consumers)
    refs = _Refs(
        q=q,
        queue=ItemQueue.of([q], stream, consumers),
        stream=stream,
        block_list=block_list,
        padding=Padding.of(visibility.by_key, kv_heads, shape.columns),
        scoring=layout.laid_out(scoring, shape),
        results=results,
        staging=tuple(staging_for(x, value_dim, consumers, most) for x in sent),
        meeting=plgpu.Barrier(num_arrivals=consumers),
        halves=halves,
    )
    assert refs.stream.values.slots > 1, "A step waits for its values while it holds the last."

    def body(refs: _Refs) -> None:
        scheduler = PersistentScheduler(order, refs.queue, (refs.q,), refs.stream, refs.block_list)
        scheduler.run(_Kernel(refs, scheduler).compute)

    sizes = order.persistent_blocks, consumers + 1
    exact = needs_exact_math(scoring, q.dtype)
    done = launch(body, refs, "jaxmask_forward", *sizes, exact_math=exact, in_pairs=bool(halves))
    return jax.tree.map(lambda x: x if x.ndim == 4 else x[..., :q_len].mT, done.results)


class _Kernel(NamedTuple):
    refs: _Refs
    scheduler: PersistentScheduler

    def compute(self, consumer: Array, share: Share, steps: Steps) -> None:
        scorer, v = Scorer(self.refs.scoring, share.sequence), self.refs.stream.v
        sink, value_dim = scorer.load_sink(share.head), self.refs.stream.values.width
        start = OnlineSoftmax.start(scorer, weight_of_max(v.shape[1], v.dtype))
        attend = functools.partial(self._attend, consumer, share, steps, start)

        def see_nothing() -> tuple[Array, OnlineSoftmax]:
            self.refs.queue.own.release(share.slot)
            return matrix_of(0, value_dim), start

        def see_some() -> tuple[Array, OnlineSoftmax]:
            return pl.run_scoped(attend, accumulator(value_dim))

        out, softmax = lax.cond(steps.end > steps.first, see_some, see_nothing)
        self._write(consumer, share, softmax.finish(out, scorer, sink))

    def _attend(
        self, consumer: Array, share: Share, steps: Steps, start: OnlineSoftmax, out: Ref
    ) -> tuple[Array, OnlineSoftmax]:
        """The sum of weighted values over one item's steps, and the softmax that normalises it."""
        refs, keys, values = self.refs, self.refs.stream.keys, self.refs.stream.values
        scorer, width = Scorer(refs.scoring, share.sequence), refs.block_list.shape.columns
        kv_where = refs.stream.where(share.where, refs.q.shape[2])
        # Four registers spare a short block list a wait for global memory.
        span = load_span(refs.block_list.clauses[0], share.where, share.first_row)

        def weigh(step: Array, softmax: OnlineSoftmax, last_weights: Array | None, acc: Ref) -> Any:
            """Starts this tile's MMA with the keys and the last one's with the values."""
            (q,) = self.scheduler.own(consumer, share, step)
            plgpu.wgmma(acc, q, transposed(*keys.contents(step)))
            if last_weights is not None:
                plgpu.wgmma(out, last_weights, *values.contents(step - 1))
                softmax = softmax.count(last_weights)
            entry = refs.stream.entry(step)
            tile = Tile(share.where, share.first_row, column_tile(entry) * width, width)
            mask, loading = TileMask(refs.block_list, tile, entry, span), scorer.loading(tile)
            clear = clearing(refs.padding, kv_where, column_tile(entry), consumer, refs.meeting)

            products = plgpu.wgmma_accumulator_load(acc, wait_n=0 if last_weights is None else 1)
            keys.release(step)
            refs.queue.own.release(share.slot, when=step == steps.end - 1)
            products = joined(refs.halves, products, consumer)
            scores = mask.apply(loading.scores(products, tile))
            greatest = scores.max(axis=1)
            clear(*values.wait(step))
            if last_weights is None:
                softmax, scores, _ = softmax.update_max(scores, greatest, None, scorer, tile)
            else:
                sums = out[...]
                values.release(step - 1)
                softmax, scores, out[...] = softmax.update_max(scores, greatest, sums, scorer, tile)
            softmax, weights = softmax.add(scores, loading, tile)
            return softmax, weights.astype(q.dtype)

        def advance(step: Array, carry: tuple[OnlineSoftmax, Array | None]) -> Any:
            keys.wait(step)  # Before the accumulator exists, so that ptxas need not zero it.
            return pl.run_scoped(functools.partial(weigh, step, *carry), accumulator(width))

        carry = advance(steps.first, (start, None))
        softmax, weights = lax.fori_loop(steps.first + 1, steps.end, advance, carry)
        plgpu.wgmma(out, weights, *values.contents(steps.end - 1))
        softmax = softmax.count(weights)
        total = out[...]
        values.release(steps.end - 1)
        return total, softmax

    def _write(self, consumer: Array, share: Share, finished: Finished) -> None:
        out, normaliser, correction = self.refs.results
        results = [(finished.out, out)]
        if correction is not None:
            results.append((finished.remainder(out.dtype), correction.remainder))
        staging = [None if x is None else x.at[consumer] for x in self.refs.staging]
        both = zip(results, staging, strict=True)
        send_tokens(*(Parcel(x, via, Tokens(to, *share.tokens)) for (x, to), via in both))
        rows = *share.where, share.rows
        normaliser.row_max[rows], normaliser.log_sum[rows] = finished.normaliser
        if correction is not None:
            correction.anchors[rows] = finished.anchors
