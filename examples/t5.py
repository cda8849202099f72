"""T5-small with beam search: a learned table of distances, and a memory that is projected once."""

import argparse
from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import safetensors.numpy
import tokenizers
from flax import nnx
from huggingface_hub import hf_hub_download
from jaxtyping import Array, Float, Int32

import jaxmask as jm
from examples.recipes import t5_bias

MODEL = "google-t5/t5-small"
WIDTH, HEADS, LAYERS, INNER, BUCKETS, VOCABULARY, START, STOP = 512, 8, 6, 2048, 32, 32128, 0, 1


class RelativeBias(nnx.Module):
    def __init__(self, two_sided: bool) -> None:
        self.table, self.two_sided = nnx.Param(jnp.zeros((BUCKETS, HEADS))), two_sided

    def __call__(self, s: Array, b: Array, h: Array, i: Array, j: Array) -> Array:
        return s + t5_bias(self.table[...], h, j - i, two_sided=self.two_sided)


class Block(nnx.Module):
    def __init__(self, bias: RelativeBias, decode: bool, rngs: nnx.Rngs) -> None:
        shared = {"use_bias": False, "rngs": rngs}
        attention = partial(jm.nnx.MultiHeadAttention, HEADS, WIDTH, scale=1.0, **shared)
        self.norms = nnx.List(nnx.RMSNorm(WIDTH, rngs=rngs) for _ in range(2 + decode))
        self.SelfAttention = attention(score_fn=bias, decode=decode)
        self.EncDecAttention = attention(keeps_memory=True, decode=True) if decode else None
        self.wi, self.wo = nnx.Linear(WIDTH, INNER, **shared), nnx.Linear(INNER, WIDTH, **shared)

    def __call__(self, x: Float[Array, "batch T width"], memory: Array | None) -> Array:
        x = x + self.SelfAttention(self.norms[0](x))
        if self.EncDecAttention is not None:
            x = x + self.EncDecAttention(self.norms[1](x), memory)
        return x + self.wo(nnx.relu(self.wi(self.norms[-1](x))))


class Stack(nnx.Module):
    def __init__(self, decode: bool, rngs: nnx.Rngs) -> None:
        bias = RelativeBias(two_sided=not decode)
        self.block = nnx.List(Block(bias, decode, rngs) for _ in range(LAYERS))
        self.final_layer_norm = nnx.RMSNorm(WIDTH, rngs=rngs)

    def __call__(self, x: Float[Array, "batch T width"], memory: Array | None = None) -> Array:
        for block in self.block:
            x = block(x, memory)
        return self.final_layer_norm(x)


class T5(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        self.shared = nnx.Embed(VOCABULARY, WIDTH, rngs=rngs)
        self.encoder, self.decoder = Stack(False, rngs), Stack(True, rngs)


@nnx.jit
def _step(
    model: T5, rows: Int32[Array, " beams"], ids: Int32[Array, " beams"], prompt: Any = None
) -> Float[Array, "beams vocabulary"]:
    """Continues these rows by these tokens. Only the first step gets the prompt."""
    jm.nnx.edit_caches(model, lambda cache: cache.take(rows))
    memory = None if prompt is None else model.encoder(model.shared(prompt[None]))
    states = model.decoder(model.shared(ids[:, None]), memory)[:, 0]
    return jax.nn.log_softmax(model.shared.attend(states * WIDTH**-0.5))


def beam_search(model: T5, prompt: Sequence[int], beams: int, max_tokens: int) -> list[int]:
    """The answer with the best mean log probability, among those that `beams` beams find."""
    model = nnx.clone(model)
    for block in model.decoder.block:
        block.SelfAttention.init_cache((1, max_tokens, WIDTH))
    following = _step(model, np.array([0]), np.array([START]), np.array(prompt))
    texts, scores, ended = [[]], np.zeros(1, np.float32), []
    for length in range(1, max_tokens + 1):
        totals = (scores[:, None] + np.asarray(following)).ravel()
        best = np.argsort(-totals)[: 2 * beams]  # At most half of them can be stops.
        rows, ids = np.divmod(best, VOCABULARY)
        texts = [[*texts[row], int(token)] for row, token in zip(rows, ids, strict=True)]
        ends = (ids == STOP) | (length == max_tokens)
        ended += [(totals[best[n]] / length, texts[n]) for n in np.flatnonzero(ends[:beams])]
        ended, going = sorted(ended)[-beams:], np.flatnonzero(~ends)[:beams]
        texts, scores = [texts[n] for n in going], totals[best[going]]
        if not texts or (len(ended) == beams and scores[0] / length <= ended[0][0]):
            break
        following = _step(model, rows[going], ids[going])
    return ended[-1][1]


def load() -> tuple[T5, Any]:
    """The model and its tokenizer, from the Hugging Face hub."""
    tensors = safetensors.numpy.load_file(hf_hub_download(MODEL, "model.safetensors"))
    model = nnx.eval_shape(lambda: T5(nnx.Rngs(0)))
    for (*path, role), parameter in nnx.to_flat_state(nnx.state(model, nnx.Param)):
        tensor = tensors[f"{_stored_name(path)}.weight"]
        tensor = tensor.T.reshape(parameter.shape) if role == "kernel" else tensor
        parameter.set_value(jnp.asarray(tensor))
    stored = tokenizers.Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json"))
    return model, stored.compile() if hasattr(stored, "compile") else stored


def _stored_name(path: list[Any]) -> str:
    match path:
        case [stack, "block", n, "norms", layer]:
            return f"{stack}.block.{n}.layer.{layer}.layer_norm"
        case [stack, "block", n, "wi" | "wo" as name]:
            return f"{stack}.block.{n}.layer.{1 + (stack == 'decoder')}.DenseReluDense.{name}"
        case [stack, "block", n, kind, name, *_]:
            name = "relative_attention_bias" if name == "score_fn" else name[0]
            return f"{stack}.block.{n}.layer.{int(kind == 'EncDecAttention')}.{kind}.{name}"
    return ".".join(path)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m examples.t5", description=__doc__)
    parser.add_argument("prompts", nargs="+", help='as in "translate English to German: Hello."')
    parser.add_argument("--beams", type=int, default=4, help="default: %(default)s")
    parser.add_argument("--tokens", type=int, default=64, help="the most in an answer")
    args = parser.parse_args(argv)
    if min(args.beams, args.tokens) < 1:
        parser.error(f"--beams and --tokens must be positive, got {args.beams} and {args.tokens}.")
    model, tokenizer = load()
    for prompt in args.prompts:
        answer = beam_search(model, tokenizer.encode(prompt).ids, args.beams, args.tokens)
        print(f"> {prompt}\n{tokenizer.decode(answer, skip_special_tokens=True)}\n")


if __name__ == "__main__":
    main()
