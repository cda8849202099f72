"""Output, lse and gradients under masks that are arrays, functions or packed bits."""

import numpy as np
import pytest

from tests.support.checks import for_a_gpu, kernels_only, large, not_interpreted, tiled_only
from tests.support.compiling import quick_jit
from tests.support.data import documents, holes, integers, patches
from tests.support.decoding import slow_without_kernels
from tests.support.rules import causal, from_array, from_fn, padding, segments, sliding_window

T, S = 150, 260


def bands(b, h, p, r, widths):
    return (r <= p + b) & (p - r < widths[h]) | (r % 97 == h)


BANDS = from_fn(bands, np.array([40, 200]))
PER_HEAD = patches(2, 2, T, S, size=128)


def inputs(backend, **sizes):
    return backend.inputs(T, S, **{"batch": (2,), "heads": 2} | sizes)


@kernels_only
def test_an_array_for_each_head(backend):
    backend.check(from_array(PER_HEAD[:1]), inputs(backend, batch=(1,)))


def test_a_function_of_each_head_that_reads_an_array(backend):
    backend.check(BANDS, inputs(backend, batch=(1,), dim=128))


@not_interpreted
@pytest.mark.parametrize(
    ("dim", "lengths"), [(64, (530, 600)), for_a_gpu(128, (600, 300)), for_a_gpu(256, (T, 530))]
)
@tiled_only
@pytest.mark.slow_without_kernels
def test_skipped_partial_and_full_tiles_by_head_and_sequence(backend, dim, lengths):
    x = backend.inputs(*lengths, batch=(2,), heads=4, kv_heads=2, dim=dim, d_lse=True)
    backend.check(from_array(patches(2, 4, *lengths, size=256)), x)


@pytest.mark.parametrize("shape", [large((T, S)), (1, 2, 1, S), large((2, 1, T, 1))], ids=str)
def test_arrays_that_broadcast(backend, pytestconfig, shape):
    if shape == (T, S):
        slow_without_kernels(backend, pytestconfig)
    backend.check(from_array(holes(*shape)), inputs(backend))


@not_interpreted
def test_small_plain_arrays_broadcast(backend, pytestconfig):
    slow_without_kernels(backend, pytestconfig)
    x = backend.inputs(32, batch=(2,), heads=4)
    for shape in [(2, 1, 1, 32), (1, 1, 32, 32), (1, 4, 32, 32), (32, 32)]:
        backend.assert_accurate(backend.run(x, holes(*shape)), from_array(holes(*shape)), x)


@not_interpreted
def test_an_array_means_the_same_in_every_dtype(backend, pytestconfig):
    slow_without_kernels(backend, pytestconfig)
    for dtype in (bool, np.int64, np.uint8):
        backend.check(from_array(PER_HEAD[:1].astype(dtype)), inputs(backend, batch=(1,)))


@not_interpreted
def test_garbage_in_keys_that_a_flax_padding_mask_hides(backend):
    x, real = inputs(backend), holes(2, S) & (np.arange(S) < [[100], [S]])
    k, v = (np.where(real[..., None, None], a, np.nan).astype(a.dtype) for a in (x.k, x.v))
    rule = from_array(real[:, None, None])
    backend.assert_accurate(backend.run(x._replace(k=k, v=v), rule.mask()), rule, x)


RESTARTING = np.r_[-10:140, :110]
COMBINATIONS = {
    "all_kinds": causal() & segments(documents(90, 60), documents(200, 60)) & ~from_array(PER_HEAD),
    "either": (sliding_window(9) | ~BANDS & from_array(holes(T, S))) & padding(kv_lengths=[S, 131]),
    "positions": BANDS.with_positions(RESTARTING[-T:], RESTARTING),
}


@not_interpreted
@pytest.mark.parametrize("name", COMBINATIONS)
def test_combinations(backend, pytestconfig, name):
    if name != "all_kinds":
        slow_without_kernels(backend, pytestconfig)
    backend.check(COMBINATIONS[name], inputs(backend))


@not_interpreted
@pytest.mark.slow_without_kernels
def test_a_function_counts_sequences_through_all_batch_dims(backend):
    rule = from_fn(lambda b, h, p, r, ids: ids[b, p] == ids[b, r], integers(3, 6, 40))
    backend.check(rule & from_array(holes(2, 1, 1, 40, 40)), backend.inputs(40, batch=(2, 3)))


@not_interpreted
@pytest.mark.slow_without_kernels
def test_packed_bits_serve_as_their_mask(backend):
    packed = quick_jit(lambda mask: mask.pack(T, S, batch=2, heads=2))(BANDS.mask())
    x = inputs(backend)
    backend.assert_accurate(backend.run(x, packed), BANDS, x)


@not_interpreted
@pytest.mark.parametrize("planned", [{"batch": 2, "heads": 2}, {"batch": 1, "heads": 1}], ids=str)
@tiled_only
def test_a_plan_of_a_function_is_right_whatever_sizes_it_was_made_for(
    backend, pytestconfig, planned
):
    if planned["batch"] == 2:
        slow_without_kernels(backend, pytestconfig)
    x, plan = inputs(backend), quick_jit(lambda mask: mask.plan(T, S, **planned))(BANDS.mask())
    backend.assert_accurate(backend.run(x, plan), BANDS, x)


@not_interpreted
def test_a_traced_plain_array_is_read_as_flags_and_never_as_a_bias(backend):
    x, flags = inputs(backend), PER_HEAD[:, :1].astype(np.int32)
    backend.assert_accurate(backend.run(x, flags), from_array(flags), x)
    for hidden in (np.iinfo(np.int32).min, -10_000):
        additive = np.where(flags, 0, hidden).astype(np.int32)
        assert np.isnan(backend.run(x, additive).out.astype(float)).all()
