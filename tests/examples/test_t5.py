"""The T5 example gives the tokens that transformers gives.

Each line of t5_answers.jsonl was made on a CPU, with transformers 5.27.1 and torch 2.13.0:

    tokenizer = AutoTokenizer.from_pretrained("google-t5/t5-small")
    model = AutoModelForSeq2SeqLM.from_pretrained("google-t5/t5-small", dtype=torch.float32)
    inputs = tokenizer(prompt, return_tensors="pt")
    ids = model.generate(**inputs, num_beams=beams, max_new_tokens=24)[0, 1:].tolist()
"""

import json
from pathlib import Path

import pytest

pytest.importorskip("huggingface_hub")
pytest.importorskip("safetensors")
pytest.importorskip("tokenizers")

from examples import t5


@pytest.mark.slow
def test_beam_search_gives_the_tokens_of_transformers(on_cpu):
    lines = Path(__file__).with_name("t5_answers.jsonl").read_text().splitlines()
    (model, tokenizer), cases = t5.load(), [*map(json.loads, lines)]
    for case in cases:
        assert case["ids"] != case["greedy_ids"], "a case must need its beams"
        prompt = tokenizer.encode(case["prompt"]).ids
        assert t5.beam_search(model, prompt, case["beams"], 24) == case["ids"]
