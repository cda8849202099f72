"""The training example: its text, its packing, its config and its runs."""

import collections
import itertools
from pathlib import Path

import jax
import numpy as np
import pytest

pytest.importorskip("charset_normalizer")
pytest.importorskip("optax")
pytest.importorskip("pydantic")
pytest.importorskip("tqdm")

from configs import ConfigError, read
from examples import train
from examples.config import Config
from examples.model import layer_masks, next_byte_loss
from examples.packing import PAD_ID, Rows, batches, pack
from examples.text import TextError, folder_documents, python_documents
from tests.support.compiling import quick_jit

CONFIGS = Path(__file__).parents[2] / "configs"
SMALL = """
[model]
layers = 2
width = 32
heads = 2
kv_heads = 1
head_dim = 16
window = 4

[training]
row_length = 128
rows_per_batch = 2
steps = 1000
learning_rate = 1e-2
"""


def written(path, text):
    path.write_text(text)
    return path


def test_packing_loses_no_byte_and_restarts_positions():
    rng = np.random.default_rng(0)
    documents = [rng.bytes(n) for n in (0, 1, 49, 50, 51, 100, 173, *rng.integers(1, 40, 300))]
    rows = pack(documents, 50, seed=0)

    found = []
    for tokens, ids, positions in zip(*rows, strict=True):
        for place in (np.flatnonzero(ids == i) for i in set(ids) - {PAD_ID}):
            np.testing.assert_array_equal(positions[place], place - place[0])
            found.append(tokens[place].tobytes())
    pieces = [d[at : at + 50] for d in documents for at in range(0, len(d), 50)]
    assert sorted(found) == sorted(pieces)
    assert np.mean(rows.document_ids == PAD_ID) < 0.1


@pytest.mark.parametrize("rows_per_batch", [2, 5])
def test_batches_use_every_row_equally(rows_per_batch):
    rows = pack([b"aa", b"bb", b"cc"], 2, seed=0)
    dealt = itertools.islice(batches(rows, rows_per_batch, seed=0), 3)
    counts = collections.Counter(row.tobytes() for batch in dealt for row in batch.tokens)
    assert counts == dict.fromkeys([b"aa", b"bb", b"cc"], rows_per_batch)


def test_the_default_text_has_many_documents_of_varied_length():
    lengths = [len(document) for document in python_documents()]
    assert len(lengths) > 500
    assert np.quantile(lengths, 0.9) > 10 * np.quantile(lengths, 0.1)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
def test_marks_and_line_ends_are_normalised(tmp_path, encoding):
    (tmp_path / "inner").mkdir()
    (tmp_path / "inner" / "a.txt").write_bytes("\ufeffcafé\r\ntea\r".encode(encoding))
    (tmp_path / "empty.txt").touch()
    (tmp_path / ".hidden").write_bytes(b"\xff\0")
    assert folder_documents(tmp_path) == ["café\ntea\n".encode()]


@pytest.mark.parametrize("text", ["\x1b[0m\x01\x02§¶" * 9, "# coding: latin-1\né", "+/v8 tea"])
def test_utf_8_is_read_as_it_is_however_it_looks(tmp_path, text):
    (tmp_path / "a.txt").write_bytes(text.encode())
    assert folder_documents(tmp_path) == [text.encode()]


@pytest.mark.parametrize(
    "content",
    [
        "café".encode("latin-1"),
        "tea".encode("utf-16-le"),
        "お茶をどうぞ".encode("utf-16-le"),
        "tea".encode("utf-16")[:-1],
        "tea".encode("utf-8-sig") + b"\xe9",
    ],
)
def test_a_file_in_an_unknown_encoding_is_named(tmp_path, content):
    (tmp_path / "odd.txt").write_bytes(content)
    with pytest.raises(TextError, match=r"odd\.txt is not text in UTF-8"):
        folder_documents(tmp_path)


def test_a_folder_without_text_is_refused(tmp_path):
    (tmp_path / "empty.txt").touch()
    with pytest.raises(TextError, match="no text"):
        folder_documents(tmp_path)
    with pytest.raises(TextError, match="not a folder"):
        folder_documents(tmp_path / "absent")


@pytest.mark.parametrize("name", ["train-tiny.toml", "train-h100.toml"])
def test_the_shipped_configs_have_both_kinds_of_layer(name):
    config = read(Config, CONFIGS / name)
    assert config.model.layers >= 2
    assert config.model.window < config.training.row_length


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("window", "windw", r"unknown key model\.windw\. Did you mean window"),
        ("[training]", "[trainig]", "unknown key trainig"),
        ("width = 32", "", r"model\.width is missing"),
        ("layers = 2", 'layers = "2"', r"model\.layers should be a valid integer, got '2'"),
        ("layers = 2", "layers = true", r"model\.layers should be a valid integer, got True"),
        ("steps = 1000", "steps = 1e3", r"training\.steps should be a valid integer, got 1000\.0"),
        ("1e-2", "nan", r"training\.learning_rate should be .*, got nan"),
        ("1e-2", "inf", r"training\.learning_rate should be a finite number, got inf"),
        ("1e-2", "true", r"training\.learning_rate should be a valid number, got True"),
        ("1000", str(2**64), r"training\.steps should be less than"),
        ("128", "1", r"training\.row_length should be greater than or equal to 2, got 1"),
        ("1e-2", "1\n[mesh]\nbalance = 1", r"mesh\.balance should be a valid boolean, got 1"),
        ("1e-2", "1\n[mesh]\nx = 1", r"unknown key mesh\.x\. The keys are rows, tokens, heads"),
        ("1e-2", "1\n[mesh]\nrows = 3", r": mesh\.rows must divide .* \(2\), got 3"),
        (SMALL, "model = 3", "model should be a table, got 3"),
        (SMALL, "", "model is missing"),
        (
            "kv_heads = 1",
            "kv_heads = 3",
            r"model\.heads must be a multiple .*, got 2 and 3",
        ),
        ("layers = 2", "layers 2", "line 3"),
    ],
    ids=lambda text: text[:20],
)
def test_a_bad_config_names_its_key(tmp_path, old, new, message):
    with pytest.raises(ConfigError, match=message) as raised:
        read(Config, written(tmp_path / "bad.toml", SMALL.replace(old, new)))
    assert "bad.toml: " in str(raised.value)


def test_a_config_may_have_a_mark_and_windows_line_ends(tmp_path):
    (tmp_path / "a.toml").write_bytes(SMALL.replace("\n", "\r\n").encode("utf-8-sig"))
    assert read(Config, tmp_path / "a.toml").model.window == 4


def test_a_config_that_cannot_be_read_is_named(tmp_path):
    (tmp_path / "a.toml").write_bytes(SMALL.encode("utf-16"))
    with pytest.raises(ConfigError, match=r"a\.toml is not in UTF-8"):
        read(Config, tmp_path / "a.toml")
    with pytest.raises(ConfigError, match="directory"):
        read(Config, tmp_path)


def test_the_command_reports_bad_input_without_a_traceback(capsys):
    with pytest.raises(SystemExit, match="2"):
        train.main([str(CONFIGS / "train-tiny.toml"), "--steps", "0"])
    assert "steps should be greater than 0, got 0" in capsys.readouterr().err


def test_the_loss_crosses_no_boundary_and_no_padding():
    ids = np.array([[1, 1, 1, 2, 2, PAD_ID, PAD_ID]])
    rows = Rows(np.ones_like(ids), ids, np.zeros_like(ids))
    gradient = quick_jit(jax.grad(next_byte_loss))(np.zeros((1, 7, 256), np.float32), rows)
    np.testing.assert_array_equal(np.any(np.asarray(gradient), -1), [[1, 1, 0, 1, 0, 0, 0]])


def test_layers_see_only_their_own_document():
    ids = np.array([[1, 1, 1, 2, 2, PAD_ID, PAD_ID]])
    window, whole = quick_jit(lambda ids: [m.to_array(7, 7).sum(-1) for m in layer_masks(ids, 2)])(
        ids
    )
    np.testing.assert_array_equal(window[0, 0], [1, 2, 2, 1, 2, 0, 0])
    np.testing.assert_array_equal(whole[0, 0], [1, 2, 3, 1, 2, 0, 0])


@pytest.mark.slow
def test_the_loss_falls_and_tracks_dense_attention(tmp_path, capsys):
    (tmp_path / "text").mkdir()
    for i in range(20):
        written(tmp_path / "text" / f"{i}.txt", "the quick brown fox jumps. " * (1 + i % 4))
    config = written(tmp_path / "small.toml", SMALL)
    flags = ["--text", str(tmp_path / "text"), "--steps", "30", "--attention", "both"]
    assert train.main([str(config), *flags]) == 0

    lines = [line.split() for line in capsys.readouterr().out.splitlines() if line]
    losses = {int(w[0]): list(map(float, w[1:])) for w in lines if len(w) == 3 and w[0].isdigit()}
    assert list(losses) == [1, 10, 20, 30]
    assert max(losses[30]) < 0.5 * min(losses[1])
    largest_gap = float(lines[-1][5].rstrip(","))
    assert largest_gap < (1e-3 if jax.default_backend() == "cpu" else 0.1)  # bfloat16 elsewhere.
