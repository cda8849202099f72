"""The benchmark's cases, checker and peers."""

import dataclasses
import functools
import pickle

import jax
import numpy as np
import pytest

from benchmarks import oracle, ours
from benchmarks.cases import Suite
from benchmarks.contender import CannotRun
from benchmarks.peers import PEERS, flash_attention, jax_nn, tokamax_mosaic
from configs import ConfigError, read
from tests.benchmarks.cases import CASES, CONFIGS, SUITE, operands, visible
from tests.support.compiling import quick_jit

every_case = pytest.mark.parametrize("case", CASES.values(), ids=CASES)


def errors_of(case, contender, with_padding=True):
    run = contender.forward if case.decode or contender.forward_only else contender.forward_backward

    @quick_jit
    def errors(operands):
        got = run(operands, contender.mask_inputs())
        return oracle.errors(case, got, oracle.expected(case, operands)[: len(got)], with_padding)

    return np.asarray(errors(operands(case)))


def tolerance(case):
    return oracle.DROPOUT_TOLERANCE if case.dropout else oracle.TOLERANCES[case.dtype]


def test_documents_repeat_to_fill_a_row():
    np.testing.assert_array_equal(CASES["docs"].document_edges(), [0, 7, 10, 17, 20, 24])


@every_case
def test_our_mask_the_count_of_pairs_and_the_ranges_of_keys_follow_the_case(case):
    want = visible(case)
    assert case.visible_pairs() == want.sum()
    mask = ours.mask(case, ours._mask_inputs(case))
    to_array = quick_jit(lambda mask: mask.to_array(case.queries, case.kv_tokens)[:, 0])
    got = True if mask is None else to_array(mask)
    np.testing.assert_array_equal(np.broadcast_to(got, want.shape), want)
    if not (case.first or case.blocks or case.dilation):
        (start, end), keys = (
            (bound[..., None] for bound in case.key_ranges()),
            np.arange(case.kv_tokens),
        )
        np.testing.assert_array_equal((start <= keys) & (keys < end), want)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["first", "prefix", "docs", "padded", "decode", "cross", "bias", "table"]
)
def test_jax_nn_is_given_the_case_and_agrees_with_the_oracle(name):
    assert errors_of(CASES[name], jax_nn.xla(CASES[name])).max() < oracle.TOLERANCES["float32"]


@pytest.mark.skipif(jax.default_backend() == "gpu", reason="Flex would compile")
def test_only_flex_is_given_chosen_blocks_also_in_another_process():
    for name, entrant in pickle.loads(pickle.dumps(PEERS)).items():
        with pytest.raises(CannotRun, match="GPU" if name == "flex" else "not tried with blocks"):
            entrant(CASES["blocks"])


def test_the_checker_rejects_a_window_that_is_off_by_one():
    wider = dataclasses.replace(CASES["docs"], window=6)
    assert errors_of(CASES["docs"], jax_nn.xla(wider)).min() > max(oracle.TOLERANCES.values())


DROPPING = dataclasses.replace(
    CASES["padded"], batch=64, tokens=64, dim=32, lengths=(64, 40), dropout=0.1
)


@pytest.mark.slow
@pytest.mark.parametrize("case", [CASES["bias"], CASES["table"], DROPPING], ids=lambda x: x.name)
def test_jaxmask_is_given_the_case(case, quick_backend):
    assert errors_of(case, ours.contender(case)).max() < tolerance(case)


@pytest.mark.slow
@pytest.mark.parametrize("rate", [None, 0.1, 0.15])
def test_the_checker_accepts_only_the_cases_rate_of_dropout(rate):
    errors = errors_of(DROPPING, jax_nn.xla(dataclasses.replace(DROPPING, dropout=rate)))
    assert (errors.max() < oracle.DROPOUT_TOLERANCE) == (rate == 0.1)


def torch_verdict(case, entry):
    got = tuple(entry.calls(jax.device_put(operands(case)))["forward_backward"]())
    assert len(got) == 4 + len(case.learned())
    want = quick_jit(functools.partial(oracle.expected, case))(operands(case))
    return oracle.errors(case, got, want, with_padding=False).max() < tolerance(case)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["full", "first", "padded", "cross", "bias", "table", "dropout"])
def test_sdpa_is_given_the_case(name):
    pytest.importorskip("torch")
    from benchmarks.peers import sdpa

    case = CASES.get(name, DROPPING)
    assert torch_verdict(case, sdpa.entry(case, "cpu"))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["full", "docs", "padded", "cross"])
def test_flash_attention_2_is_given_the_case(name, monkeypatch):
    """Its kernels need a GPU, so dense attention stands in for them."""
    torch = pytest.importorskip("torch")
    from benchmarks.peers import flash_attention_2

    def dense(q, k, v, edges, _, longest, __, rate, is_causal, ___, **window):
        if edges is not None:
            assert edges.diff().max() == longest
            sequences = zip(*(x.split(edges.diff().tolist()) for x in (q, k, v)), strict=True)
            rest = None, None, 0, 0, rate, is_causal, False
            return [torch.cat([dense(*x, *rest, **window)[0] for x in sequences])]
        ahead = torch.arange(q.shape[-3])[:, None] - torch.arange(k.shape[-3])
        seen = (ahead <= window.get("window_size_left", 99)) & ((ahead >= 0) | (not is_causal))
        q, k, v = (x.transpose(-3, -2) for x in (q, k, v))
        attend = torch.nn.functional.scaled_dot_product_attention
        return [attend(q, k, v, seen, enable_gqa=True).transpose(-3, -2)]

    monkeypatch.setattr(flash_attention_2, "_flash_attention", dense)
    monkeypatch.setattr(flash_attention_2, "require_16_bits", lambda case: None)
    assert torch_verdict(CASES[name], flash_attention_2.entry(CASES[name], "cpu"))


def test_the_checker_finds_nan_anywhere_except_in_undefined_padding():
    case = CASES["padded"]
    got = operands(case)[:1]
    got[0][1, 9:] = 0
    want = (oracle._sample(case, got[0]),)
    errors = quick_jit(lambda got, with_padding: oracle.errors(case, got, want, with_padding)[0])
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
    lengths, _, offsets, _ = quick_jit(_fix_seqlen_offsets)(*arguments)
    starts = np.ravel(offsets) // (case.heads * case.dim)
    np.testing.assert_array_equal(starts[:11], [0, 7, 10, 17, 20, 24, 31, 34, 41, 44, 48])
    np.testing.assert_array_equal(np.ravel(lengths), np.diff(starts[:11]))


def test_flash_attention_gets_each_document_and_each_row_of_padding_once():
    case = dataclasses.replace(CASES["docs"], lengths=(24, 9))
    want = [0, 7, 10, 17, 20, 24, 31, 33, 48]
    np.testing.assert_array_equal(flash_attention.sequence_edges(case), want)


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
    if case.keys or case.learned():
        pytest.skip("it is not tried on these")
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


@pytest.mark.parametrize("name", ["cpu", "gpu", "shapes", "everyday"])
def test_the_shipped_suites_count_their_work(name):
    for case in read(Suite, CONFIGS / f"benchmark-{name}.toml").cases:
        assert case.queries < case.visible_pairs() <= case.batch * case.queries * case.kv_tokens


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("windw = 4", r"unknown key cases\[0\]\.windw\. Did you mean window"),
        ("docs = [3, 2.5]", r"cases\[0\]\.docs\[1\] should be a valid integer, got 2\.5"),
        ("docs = 3", r"cases\[0\]\.docs should be a list, got 3"),
        ("lengths = [17]", r"cases\[0\]\.lengths must be .* at most 16, got \[17\]"),
        ("first = 2", "first needs a window"),
        ("keys = 3", "keys needs causal = false"),
        ("dropout = 1.0", "dropout should be less than 1"),
        ("decode = true", "decode needs lengths"),
        (SUITE, "different names"),
    ],
)
def test_a_bad_suite_names_its_key(tmp_path, line, message):
    (tmp_path / "bad.toml").write_text(SUITE + line)
    with pytest.raises(ConfigError, match=message):
        read(Suite, tmp_path / "bad.toml")
