"""The generation example, on a tiny random checkpoint and on SmolLM2.

Each line of smollm2_answers.jsonl was made from its prompt alone, unpadded, on a CPU, with
transformers 5.27.1 and torch 2.13.0, at the model's revision 12fd25f7:

    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    tokenizer = AutoTokenizer.from_pretrained(name)
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    chat = [{"role": "user", "content": prompt}]
    inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    ids = model.generate(**inputs, do_sample=False, max_new_tokens=32)[0].tolist()
    print(json.dumps({"prompt": prompt, "prompt_ids": ids[:-32], "answer_ids": ids[-32:]}))
"""

import json
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest

pytest.importorskip("huggingface_hub")
pytest.importorskip("jinja2")
pytest.importorskip("safetensors")
pytest.importorskip("tokenizers")

from huggingface_hub import hf_hub_download
from safetensors.numpy import save_file

from examples.checkpoint import CheckpointError, load
from examples.generate import DEFAULT_MODEL, METHODS, generate, main
from examples.prompts import PromptError
from examples.serving import drafts, serve, speculate

pytestmark = pytest.mark.usefixtures("on_cpu")  # A GPU's float32 products are less exact.

WORDS = [f"w{i}" for i in range(40)]
CONFIG = {
    "model_type": "llama",
    "vocab_size": len(WORDS),
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "max_position_embeddings": 32,
}
SHAPES = {
    "model.embed_tokens": (len(WORDS), 16),
    "model.layers.0.input_layernorm": (16,),
    "model.layers.0.self_attn.q_proj": (32, 16),
    "model.layers.0.self_attn.k_proj": (16, 16),
    "model.layers.0.self_attn.v_proj": (16, 16),
    "model.layers.0.self_attn.o_proj": (16, 32),
    "model.layers.0.post_attention_layernorm": (16,),
    "model.layers.0.mlp.gate_proj": (24, 16),
    "model.layers.0.mlp.up_proj": (24, 16),
    "model.layers.0.mlp.down_proj": (16, 24),
    "model.norm": (16,),
    "lm_head": (len(WORDS), 16),
}
TOKENIZER = {
    "version": "1.0",
    "added_tokens": [],
    "pre_tokenizer": {"type": "WhitespaceSplit"},
    "model": {"type": "WordLevel", "vocab": {w: i for i, w in enumerate(WORDS)}, "unk_token": "w0"},
}
TEMPLATE = "{{ bos_token }} {{ messages[0].content }}{% if add_generation_prompt %} w2{% endif %}"
PROMPTS = [[1, 7, 2], [1, 30, 11, 25, 4, 18, 9, 2]]
TOKENS = 10


def random_tensors():
    rng = np.random.default_rng(2)  # Its answers vary, and the short one starts with its own words.
    return {
        f"{name}.weight": rng.normal(len(shape) == 1, 0.4, shape).astype(jnp.bfloat16)
        for name, shape in SHAPES.items()
    }


def write_config(folder, **changes):
    (folder / "config.json").write_text(json.dumps(CONFIG | changes))


@pytest.fixture
def folder(tmp_path):
    write_config(tmp_path)
    save_file(random_tensors(), tmp_path / "model.safetensors")
    (tmp_path / "tokenizer.json").write_text(json.dumps(TOKENIZER))
    settings = {"chat_template": TEMPLATE, "bos_token": {"content": "w1"}}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    return tmp_path


def loaded(folder):
    return load(str(folder), jnp.float32)


def whole_answers(model, prompts):
    # A stop id that never comes shares its compiled loop with those that do.
    return generate(model, prompts, TOKENS, stop_ids=[-1])


def as_text(ids):
    return " ".join(WORDS[i] for i in ids)


@pytest.mark.slow
@pytest.mark.parametrize("method", METHODS)
def test_smollm2_answers_as_it_does_in_transformers(method):
    lines = Path(__file__).with_name("smollm2_answers.jsonl").read_text().splitlines()
    cases = [json.loads(line) for line in lines]
    # One by one, as a mirror of the hub may serve a model's files but no list of them.
    for name in ("config", "generation_config", "tokenizer", "tokenizer_config"):
        hf_hub_download(DEFAULT_MODEL, f"{name}.json")
    folder = Path(hf_hub_download(DEFAULT_MODEL, "model.safetensors")).parent
    model, tokenizer, stop_ids = load(str(folder), jnp.float32)

    prompts = [tokenizer.encode(case["prompt"], chat=True) for case in cases]
    assert prompts == [case["prompt_ids"] for case in cases]
    assert METHODS[method](model, prompts, 32, stop_ids) == [case["answer_ids"] for case in cases]


@pytest.mark.slow
def test_a_queue_on_few_pages_and_draft_trees_give_the_greedy_tokens(folder):
    model, prompts = loaded(folder).model, [*PROMPTS, [5], [3, 4, 3, 4, 3, 9, 3], [8, 8]]
    stop = [whole_answers(model, PROMPTS)[0][3]]
    greedy = generate(model, prompts, TOKENS, stop)
    assert serve(model, prompts, TOKENS, stop, rows=3, pages=8, page_size=4) == greedy
    assert speculate(model, prompts, TOKENS, stop) == greedy
    with pytest.raises(PromptError, match="4 pages"):
        serve(model, prompts, TOKENS, pages=4, page_size=4)


def test_drafts_are_what_followed_the_last_token_before():
    ids, parents = drafts([7, 1, 2, 7, 1, 3, 7, 4, 7], nodes=8, depth=2)
    assert (ids, parents) == ([7, 4, 7, 1, 3, 2], [-1, 0, 1, 0, 3, 3])


@pytest.mark.slow
def test_a_left_padded_batch_answers_as_each_prompt_does_alone(folder):
    model = loaded(folder).model
    answers = whole_answers(model, PROMPTS)
    assert answers == [generate(model, [prompt], TOKENS)[0] for prompt in PROMPTS]
    assert all(len(answer) == TOKENS and len(set(answer)) > 3 for answer in answers)


@pytest.mark.parametrize("step", [0, 2])
def test_a_row_stops_while_the_other_goes_on(folder, step):
    model = loaded(folder).model
    short, long = whole_answers(model, PROMPTS)
    assert generate(model, PROMPTS, TOKENS, [short[step]]) == [short[: step + 1], long]


@pytest.mark.parametrize("plain", [False, True])
def test_the_command_prints_each_answer_up_to_the_stop_id(folder, capsys, plain):
    short, long = whole_answers(loaded(folder).model, PROMPTS)
    write_config(folder, eos_token_id=short[2])
    texts = [as_text(prompt if plain else prompt[1:-1]) for prompt in PROMPTS]
    flags = ["--model", str(folder), f"--tokens={TOKENS}", "--dtype=float32"]
    assert main([*texts, *flags, *(["--plain"] if plain else [])]) == 0
    expected = f"> {texts[0]}\n{as_text(short[:3])}\n\n> {texts[1]}\n{as_text(long)}\n\n"
    assert capsys.readouterr().out == expected


def test_the_layout_of_newer_and_larger_checkpoints_loads(folder):
    (folder / "model.safetensors").unlink()
    tensors = list(random_tensors().items())
    for shard in (1, 2):
        save_file(dict(tensors[shard - 1 :: 2]), folder / f"model-{shard}-of-2.safetensors")
    write_config(folder, rope_parameters={"rope_type": "default", "rope_theta": 50}, eos_token_id=3)
    (folder / "generation_config.json").write_text('{"eos_token_id": [4, 5]}')
    (folder / "chat_template.jinja").write_text("w9 {{ messages[0].content }}")

    model, tokenizer, stop_ids = loaded(folder)
    assert model.config.rope_theta == 50
    np.testing.assert_array_equal(model.lm_head.kernel[...].T, dict(tensors)["lm_head.weight"])
    assert tokenizer.encode("w7", chat=True) == [9, 7]
    assert stop_ids == (4, 5)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "gpt2"}, 'model_type must be "llama".*got "gpt2"'),
        ({"architectures": ["LlamaForSequenceClassification"]}, "architectures must be"),
        ({"rope_scaling": {"rope_type": "llama3", "factor": 8}}, "rope_scaling must be null"),
        ({"rope_parameters": {"rope_type": "yarn"}}, 'rope_type must be "default"'),
        ({"rope_parameters": {"type": "linear"}}, 'rope_type must be "default"'),
        ({"rope_parameters": {"factor": 2}}, r"rope_parameters\.factor is not implemented"),
        ({"attention_bias": True}, "attention_bias must be false"),
        ({"hidden_act": "gelu"}, 'hidden_act must be "silu"'),
        ({"vocab_size": None}, "vocab_size is missing"),
        ({"num_attention_heads": 0}, "num_attention_heads must be a positive int"),
        ({"num_key_value_heads": 3}, "multiple of num_key_value_heads"),
        ({"num_hidden_layers": 2}, r"the weights lack model\.layers\.1\."),
        ({"intermediate_size": 20}, r"down_proj\.weight must have shape \(16, 20\)"),
        ({"tie_word_embeddings": True}, r"the weights hold lm_head\.weight"),
    ],
)
def test_a_config_that_cannot_run_is_refused(folder, changes, message):
    write_config(folder, **changes)
    with pytest.raises(CheckpointError, match=message):
        loaded(folder)


@pytest.mark.parametrize("name", ["config.json", "tokenizer.json", "model.safetensors"])
def test_a_damaged_or_missing_file_is_named(folder, name):
    path = folder / name
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(CheckpointError, match=f"{name}: "):
        loaded(folder)
    path.unlink()
    with pytest.raises(CheckpointError, match=f"{name} is missing"):
        loaded(folder)


@pytest.mark.parametrize(
    ("prompts", "max_tokens", "message"),
    [
        ([], 1, "no prompts"),
        ([[1], []], 1, "prompt 2 is empty"),
        ([[len(WORDS)]], 1, "outside the model's 40 tokens"),
        ([[1]], 0, "max_tokens must be positive"),
        ([[1, 2]], 31, "must fit in 32 tokens"),
    ],
)
def test_prompts_that_cannot_run_are_refused(folder, prompts, max_tokens, message):
    with pytest.raises(PromptError, match=message):
        generate(loaded(folder).model, prompts, max_tokens)


@pytest.mark.parametrize(
    ("arguments", "subfolder", "message"),
    [
        (["w3"], "absent", "absent is not a folder"),
        (["w3", ""], ".", "prompt 2 is empty"),
        (["w3", "--tokens=0"], ".", "--tokens must be positive"),
        (["w3", "--tokens=30"], ".", "must fit in 32 tokens"),
    ],
)
def test_the_command_reports_bad_input_without_a_traceback(
    folder, capsys, arguments, subfolder, message
):
    with pytest.raises(SystemExit, match="2"):
        main([*arguments, "--model", str(folder / subfolder)])
    assert message in capsys.readouterr().err
