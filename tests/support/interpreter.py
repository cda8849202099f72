"""Runs the real kernels on a CPU, in Pallas's interpreter, which raises on any race that it sees.

The interpreter lacks a few instructions and reports races that are none; mending that takes
JAX's private modules.
"""

import contextlib
import itertools
import queue
from unittest import mock

import jax
import numpy as np
from jax._src import callback
from jax._src.pallas.mosaic_gpu import core, primitives
from jax._src.pallas.mosaic_gpu.interpret import gpu_callbacks, shared_memory
from jax._src.pallas.mosaic_gpu.interpret.race_detection_state import GPURaceDetectionState
from jax.experimental import io_callback
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxmask._src.backends import platforms
from jaxmask._src.backends.gpu.common import (
    combine,
    fusing,
    global_rows,
    intrinsics,
    layout,
    mailboxes,
    tables,
    thread_order,
    tile_scheduler,
)
from jaxmask._src.backends.gpu.sm90 import counters, halves, key_schedule, tokens, wgmma
from jaxmask._src.core import derivatives

_copy = plgpu.copy_smem_to_gmem
_SHARED = shared_memory.get_memory_space_idx(core.MemorySpace.SMEM)


def _copy_or_add(source, destination, predicate=True, reduction_op=None, commit_group=True):
    if reduction_op is None:
        _copy(source, destination, commit_group=commit_group)
    else:
        assert reduction_op == "add"
        value = source[...]
        pl.when(predicate)(lambda: _add(destination, value))


def _add(destination, value, optimized=True):
    destination[...] += value


def _store_accumulator(accumulator, value):
    jax.ref.set(accumulator, ..., value)


def _fetch_add(counter, amount):
    number = counter[0]
    counter[0] = number + amount
    return number


def _store_column_sums(x, totals):
    totals[...] = x.reshape(4, 16, -1).sum(1)


def _start_transposed(left, right, transforms, ones):
    sums = () if ones is None else (left[...].astype("float32").sum(0) * ones[...].min(),)
    return jax.numpy.dot(left[...].T, right[...], preferred_element_type="float32"), *sums


def _store_strips(x, last, strips):
    strips[...] = jax.numpy.vstack([x.T, last])


def _load_strips(strips):
    return strips[...][:-1].T, strips[...][-1]


def _gather_rows(table, indices, width):
    rows = jax.numpy.where(indices[:, None] < 0, 0, table[...][indices])
    return jax.numpy.pad(rows, ((0, 0), (0, width - rows.shape[1])))


def _start_copy(tokens, buffer, *_):
    source, first = tokens.of_sequence(buffer.shape[1]), tokens.rows.start
    room = (0, buffer.shape[0]), (0, buffer.shape[1] - source.shape[1])
    padded = jax.numpy.pad(source[...], room)
    buffer[...] = jax.lax.dynamic_slice_in_dim(padded, first, buffer.shape[0])


def _store_rows(x, matrix, first_row):
    (length, dim), x = matrix.shape, x.astype(matrix.dtype)
    for rows in {min(64, length), length % 64} - {0}:

        @pl.when(jax.numpy.minimum(length - first_row, 64) == rows)
        def _(rows=rows):
            matrix[pl.ds(first_row, rows)] = x[:rows, :dim]


def _swapping():
    """The two blocks of a cluster are threads of the interpreter."""
    posted = {key: queue.Queue() for key in itertools.product(range(2), range(2))}

    def put(part, half, consumer):
        posted[1 - int(half), int(consumer)].put(np.array(part))

    def send(_, part, consumer, turn):
        io_callback(put, None, part, jax.lax.axis_index("half"), consumer, ordered=True)
        return part

    def whole(_, part, consumer, turn):
        def get(half, consumer):
            return posted[int(half), int(consumer)].get(timeout=300)

        place = jax.lax.axis_index("half"), consumer
        return part + io_callback(get, jax.typeof(part), *place, ordered=True)

    return mock.patch.multiple(halves.Halves, send=send, whole=whole)


def _column_of_thread(width):
    return jax.lax.broadcasted_iota("int32", (64, width), 1) & 0b110


def _places_in_threads(strips):
    """For each pair of a tile: its strip of 8 columns, its thread, and which of 4 numbers it is."""
    row, column = _rows_and_columns(8 * strips)
    return (
        column // 8,
        row // 16 * 32 + row % 8 * 4 + column % 8 // 2,
        row % 16 // 8 * 2 + column % 2,
    )


def _load_in_thread_order(tile, by_warp):
    (strip, thread, number), at_once = _places_in_threads(tile.shape[0]), 4 // tile.dtype.itemsize
    return tile[...].reshape(-1, 128, at_once, 4)[strip // at_once, thread, strip % at_once, number]


def _add_in_thread_order(tile, x, by_warp):
    strip, thread, number = _places_in_threads(tile.shape[0])
    tile[...] = tile[...].at[strip, number * 128 + thread].add(x)


def _post(x, mailbox):
    mailbox[...] = x.reshape(mailbox.shape)


def _collect(mailbox):
    return mailbox[...].reshape(64, -1)


def _rows_and_columns(width):
    return (jax.lax.broadcasted_iota("int32", (64, width), n) for n in range(2))


def _load_diagonals(window, is_reversed):
    row, column = _rows_and_columns(window.shape[0] - 63)
    return window[...][:: -1 if is_reversed else 1][63 + column - row]


def _add_diagonals(sums, x):
    row, column = _rows_and_columns(x.shape[1])
    place = column % 2 * 32 + row % 8 * 4 + column % 8 // 2
    sums[...] = sums[...].at[7 + column // 8 - row // 8, place].add(x)


def _scatter_add(copies, entries, x):
    copies[...] = copies[...].at[-1, entries].add(x)


def _with_sums_for_each_consumer(kind):
    """The stand-ins' adds are not atomic, and consumers share a table's entries."""
    zero_sums, add, collect = kind.zero_sums, kind.add, kind.collect
    return mock.patch.multiple(
        kind,
        zero_sums=lambda table: jax.numpy.stack([zero_sums(table)] * 2),
        add=lambda table, sums, *rest: add(table, sums.at[jax.lax.axis_index("warpgroup")], *rest),
        collect=lambda table, sums: collect(table, sums.sum(0)),
    )


_TABLES = {
    "load_diagonals": _load_diagonals,
    "add_diagonals": _add_diagonals,
    "gather": lambda table, entries: table[...][entries],
    "scatter_add": _scatter_add,
}
_COUNTERS = {
    "acquire_add": _fetch_add,
    "release_add": _fetch_add,
    # Blocks run one after another, so none finds a tile that another is still zeroing.
    "wait_for": lambda counter, least: None,
}
_INTRINSICS = {
    "fetch_increment": lambda counter, mailbox: _fetch_add(counter, 1),
    "column_of_thread": _column_of_thread,
    "any_in_warp": lambda flags: flags.any(),
    "store_column_sums": _store_column_sums,
    "store_strips": _store_strips,
    "load_strips": _load_strips,
    "widened": lambda x: jax.lax.optimization_barrier(x).astype("float32"),
    "low_bytes": lambda x: x.astype("int8"),
    "gather_rows": _gather_rows,
}


def _not_interpreted(function):
    return plgpu.force_gpu_interpret_mode(None)(function)


def _only_in_shared_memory(method):
    """Atomic adds to global memory are no races, nor are registers whose names recur."""
    check = getattr(GPURaceDetectionState, method)

    def checked(self, thread, clock, buffer, *args, **kwargs):
        if buffer.memory_space_id == _SHARED:
            check(self, thread, clock, buffer, *args, **kwargs)

    return mock.patch.object(GPURaceDetectionState, method, checked)


def _with_effects(*operands, of):
    """A linear map's kernel is traced too late to declare that the interpreter has effects."""
    return of.split(operands)[1], {callback._OrderedIOEffect}


@contextlib.contextmanager
def interpreted():
    gpu_callbacks.reset_gpu_interpret_mode_state()  # An earlier failure would linger.
    patches = (
        mock.patch.object(plgpu, "copy_smem_to_gmem", _copy_or_add),
        mock.patch.object(plgpu, "atomic_add", _add),
        mock.patch.object(platforms, "refuse_kernels", lambda: None),
        mock.patch.object(fusing, "why_not_fusible", _not_interpreted(fusing.why_not_fusible)),
        mock.patch.object(primitives, "wgmma_accumulator_store", _store_accumulator),
        _only_in_shared_memory("check_read"),
        _only_in_shared_memory("check_write"),
        mock.patch.multiple(intrinsics, **_INTRINSICS),
        mock.patch.multiple(thread_order, load=_load_in_thread_order, add=_add_in_thread_order),
        mock.patch.multiple(mailboxes, post=_post, collect=_collect),
        mock.patch.multiple(tables, **_TABLES),
        _with_sums_for_each_consumer(tables.ByDistance),
        _with_sums_for_each_consumer(tables.Lookup),
        mock.patch.multiple(counters, **_COUNTERS),
        mock.patch.object(derivatives._linear, "abstract_eval", _with_effects),
        mock.patch.object(wgmma, "start_transposed", _start_transposed),
        mock.patch.multiple(tokens, start_tma=_start_copy, start_cp_async=_start_copy),
        mock.patch.object(tokens, "show_to_mma", lambda: None),
        mock.patch.object(global_rows, "store", _store_rows),
        _swapping(),
        # It cannot reshape a reference.
        mock.patch.object(layout, "bundled", lambda tables: (tables, lambda same: same)),
        # Nor has it a barrier of the whole block. The emulator takes several warpgroups.
        mock.patch.multiple(combine, multiprocessors=lambda: 4, _MOST_WARPGROUPS=1),
        # A single block takes several items even at small sizes, and needs no atomic counter.
        mock.patch.object(tile_scheduler, "multiprocessors", lambda: 1),
        mock.patch.object(key_schedule, "multiprocessors", lambda: 1),
        plgpu.force_gpu_interpret_mode(plgpu.InterpretGPUParams(detect_races=True)),
    )
    with contextlib.ExitStack() as stack:
        for patch in patches:
            stack.enter_context(patch)
        yield
        jax.effects_barrier()
