"""The benchmark's cases, checker and peers."""

import dataclasses
from pathlib import Path

import jax
import numpy as np
import pytest

from benchmarks import oracle, ours
from benchmarks.cases import Case, Suite
from benchmarks.contender import CannotRun
from benchmarks.peers import flash_attention, jax_nn, tokamax_mosaic
from configs.reader import ConfigError, read

CONFIGS = Path(__file__).parent.parent / "configs"
SIZES = {"batch": 2, "tokens": 24, "heads": 4, "kv_heads": 2, "dim": 8, "dtype": "float32"}
CASES = {
    name: Case(name, **SIZES | options)
    for name, options in {
        "full": {"causal": False},
        "softcap": {"window": 5, "softcap": 2.0},
        "first": {"window": 5, "first": 2},
        "prefix": {"prefix": 7},
        "docs": {"docs": (7, 3), "window": 5},
        "padded": {"lengths": (24, 9)},
        "decode": {"batch": 3, "lengths": (20, 9), "causal": False, "decode": True},
    }.items()
}
SUITE = """
[[cases]]
name = "small"
batch = 1
tokens = 16
heads = 2
kv_heads = 1
dim = 8
dtype = "float32"
"""

every_case = pytest.mark.parametrize("case", CASES.values(), ids=CASES)


@pytest.fixture(autouse=True)
def exact_float32():
    with jax.default_matmul_precision("highest"):  # A GPU would use tf32.
        yield


def visible(case):
    shape = case.batch, case.queries, case.tokens
    return np.broadcast_to(jax.jit(case.visible)(*np.indices(shape, sparse=True)), shape)


def operands(case):
    rng = np.random.default_rng(0)
    return tuple(rng.standard_normal(x.shape, np.float32) for x in case.operands())


def errors_of(case, contender, with_padding=True):
    run = contender.forward if case.decode or contender.forward_only else contender.forward_backward

    @jax.jit
    def errors(operands):
        got = run(operands, contender.mask_inputs())
        return oracle.errors(case, got, oracle.expected(case, operands)[: len(got)], with_padding)

    return np.asarray(errors(operands(case)))


def test_documents_repeat_to_fill_a_row():
    np.testing.assert_array_equal(CASES["docs"].document_edges(), [0, 7, 10, 17, 20, 24])


@every_case
def test_our_mask_and_the_count_of_pairs_follow_the_case(case):
    want = visible(case)
    assert case.visible_pairs() == want.sum()
    mask = ours._mask(case, ours._mask_inputs(case))
    to_array = jax.jit(lambda mask: mask.to_array(case.queries, case.tokens)[:, 0])
    got = True if mask is None else to_array(mask)
    np.testing.assert_array_equal(np.broadcast_to(got, want.shape), want)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["first", "prefix", "docs", "padded", "decode"])
def test_jax_nn_is_given_the_case_and_agrees_with_the_oracle(name):
    assert errors_of(CASES[name], jax_nn.xla(CASES[name])).max() < oracle.TOLERANCES["float32"]


def test_the_checker_rejects_a_window_that_is_off_by_one():
    wider = dataclasses.replace(CASES["docs"], window=6)
    assert errors_of(CASES["docs"], jax_nn.xla(wider)).min() > max(oracle.TOLERANCES.values())


def test_the_checker_finds_nan_anywhere_except_in_undefined_padding():
    case = CASES["padded"]
    got = operands(case)[:1]
    got[0][1, 9:] = 0
    want = (oracle._sample(case, got[0]),)
    errors = jax.jit(lambda got, with_padding: oracle.errors(case, got, want, with_padding)[0])
    got[0][1, 9:] = np.nan
    assert errors(got, False) == 0
    assert errors(got, True) == np.inf
    got[0][0, 0, 0] = np.nan  # A head that is not in the sample.
    assert errors(got, False) == np.inf


def test_dense_scores_that_would_not_fit_are_not_tried():
    with pytest.raises(CannotRun, match="dense scores need about"):
        jax_nn.xla(dataclasses.replace(CASES["full"], tokens=1_000_000))


def test_cudnn_gets_each_document_once():
    from jax._src.cudnn.fused_attention_stablehlo import _fix_seqlen_offsets

    case = CASES["docs"]
    lengths, offsets = jax_nn._cudnn_packed(case).mask_inputs()
    arguments = lengths, lengths, offsets, offsets, *operands(case)[:2]
    lengths, _, offsets, _ = jax.jit(_fix_seqlen_offsets)(*arguments)
    starts = np.ravel(offsets) // (case.heads * case.dim)
    np.testing.assert_array_equal(starts[:11], [0, 7, 10, 17, 20, 24, 31, 34, 41, 44, 48])
    np.testing.assert_array_equal(np.ravel(lengths), np.diff(starts[:11]))


def test_flash_attention_gets_each_document_and_each_row_of_padding_once():
    case = dataclasses.replace(CASES["docs"], lengths=(24, 9))
    want = [0, 7, 10, 17, 20, 24, 31, 33, 48]
    np.testing.assert_array_equal(flash_attention.sequence_edges(case), want)


@pytest.mark.parametrize("name", sorted(CASES.keys() - {"first"}))
def test_the_ranges_of_keys_follow_the_case(name):
    start, end = (bound[..., None] for bound in CASES[name].key_ranges())
    keys = np.arange(24)
    np.testing.assert_array_equal((start <= keys) & (keys < end), visible(CASES[name]))


def test_decoding_cycles_its_lengths_and_counts_only_real_bytes():
    case = CASES["decode"]
    np.testing.assert_array_equal(visible(case).sum(axis=(1, 2)), [20, 9, 20])
    assert case.forward_bytes() == 4 * 8 * (2 * 3 * 4 + 2 * 49 * 2)


@pytest.mark.slow
@every_case
def test_tokamax_is_given_the_case(case, monkeypatch):
    kernels = pytest.importorskip("tokamax._src.ops.attention.pallas_mosaic_gpu")
    from tokamax._src.ops.attention.base import DotProductAttention

    monkeypatch.setattr(kernels, "PallasMosaicGpuFlashAttention", DotProductAttention)
    monkeypatch.setattr(tokamax_mosaic, "require_16_bits", lambda case: None)
    for way in tokamax_mosaic.contenders(case).values():
        assert errors_of(case, way, with_padding=False).max() < oracle.TOLERANCES["float32"]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["docs", "padded", "decode"])
def test_strips_give_flex_attention_its_own_block_mask(name, monkeypatch):
    torch = pytest.importorskip("torch")
    from benchmarks.peers import flex_attention

    monkeypatch.setattr(flex_attention, "_QUERIES_PER_STRIP", 128)
    case = dataclasses.replace(CASES[name], tokens=300)
    got = flex_attention.attention(case, "cpu").keywords["block_mask"]
    sizes = case.batch if case.lengths else None, None, case.queries, case.tokens
    want = flex_attention.create_block_mask(got.mask_mod, *sizes, device="cpu")
    for a, b in zip(got.as_tuple(), want.as_tuple(), strict=True):
        assert torch.equal(a, b) if torch.is_tensor(a) else a == b


@pytest.mark.parametrize("name", ["cpu", "gpu", "shapes"])
def test_the_shipped_suites_count_their_work(name):
    for case in read(Suite, CONFIGS / f"benchmark-{name}.toml").cases:
        assert case.queries < case.visible_pairs() <= case.batch * case.queries * case.tokens


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("windw = 4", r"unknown key cases\[0\]\.windw"),
        ("docs = [3, 2.5]", r"cases\[0\]\.docs\[1\] must be an integer"),
        ("docs = 3", r"cases\[0\]\.docs must be a list"),
        ("lengths = [17]", r"cases\[0\]\.lengths must be"),
        ("first = 2", "first needs a window"),
        ("decode = true", "decode needs lengths"),
        (SUITE, "different names"),
    ],
)
def test_a_bad_suite_names_its_key(tmp_path, line, message):
    (tmp_path / "bad.toml").write_text(SUITE + line)
    with pytest.raises(ConfigError, match=message):
        read(Suite, tmp_path / "bad.toml")
