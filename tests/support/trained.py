"""The queries, keys, values and output gradients of trained models' layers, on a page of text.

Both models' keys have a bias, and share offsets far above their differences. The first use
downloads a model, and keeps the arrays in `.cache`, as `python -m tests.support.trained` does.
"""

import functools
import os
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

from tests.support import data

LAYERS, TOKENS, DIM = 6, 384, 64
_ROOT = Path(__file__).parents[2]


def inputs(model, layer):
    """In bfloat16, with the gradient of the next token's loss. The mask is causal."""
    return data.Inputs(*_all_layers(model)[layer])


def _norm(weights, name, x):
    return jax.nn.standardize(x) * weights[f"{name}.weight"] + weights[f"{name}.bias"]


def _gpt2(weights, ids, attend):
    def dense(name, x):
        return x @ weights[f"{name}.weight"] + weights[f"{name}.bias"]

    embedding = weights["transformer.wte.weight"]
    x = embedding[ids] + weights["transformer.wpe.weight"][:TOKENS]
    for layer in (f"transformer.h.{n}" for n in range(LAYERS)):
        qkv = dense(f"{layer}.attn.c_attn", _norm(weights, f"{layer}.ln_1", x))
        x += dense(f"{layer}.attn.c_proj", attend(*qkv.reshape(TOKENS, 3, -1, DIM).swapaxes(0, 1)))
        hidden = jax.nn.gelu(dense(f"{layer}.mlp.c_fc", _norm(weights, f"{layer}.ln_2", x)))
        x += dense(f"{layer}.mlp.c_proj", hidden)
    return _norm(weights, "transformer.ln_f", x) @ embedding.T


def _pythia(weights, ids, attend):
    def dense(name, x):
        return x @ weights[f"{name}.weight"].T + weights[f"{name}.bias"]

    def rotated(x):  # The first quarter of each head.
        turn = jnp.exp(1j * jnp.arange(TOKENS)[:, None, None] * 1e4 ** -(jnp.arange(8) / 8))
        pairs = (x[..., :8] + 1j * x[..., 8:16]) * turn
        return jnp.concatenate([pairs.real, pairs.imag, x[..., 16:]], -1)

    x = weights["gpt_neox.embed_in.weight"][ids]
    for layer in (f"gpt_neox.layers.{n}" for n in range(LAYERS)):
        a, b = (_norm(weights, f"{layer}.{n}_layernorm", x) for n in ("input", "post_attention"))
        qkv = dense(f"{layer}.attention.query_key_value", a).reshape(TOKENS, -1, 3, DIM)
        q, k, v = jnp.moveaxis(qkv, 2, 0)
        x += dense(f"{layer}.attention.dense", attend(rotated(q), rotated(k), v))
        hidden = jax.nn.gelu(dense(f"{layer}.mlp.dense_h_to_4h", b), approximate=False)
        x += dense(f"{layer}.mlp.dense_4h_to_h", hidden)
    return _norm(weights, "gpt_neox.final_layer_norm", x) @ weights["embed_out.weight"].T


# The name on the hub, the heads, and the function that gives the logits.
MODELS = {
    "distilgpt2": ("distilbert/distilgpt2", 12, _gpt2),
    "pythia-70m": ("EleutherAI/pythia-70m", 8, _pythia),
}


@functools.cache
def _all_layers(model):
    stored = _ROOT / ".cache" / f"{model}.npy"
    if not stored.exists():
        stored.parent.mkdir(exist_ok=True)
        partial = stored.with_suffix(f".{os.getpid()}.npy")  # Other workers may be reading.
        np.save(partial, np.asarray(_compute(*MODELS[model]), jnp.bfloat16).view(np.uint16))
        partial.replace(stored)
    return np.load(stored).view(jnp.bfloat16)


@jax.default_matmul_precision("highest")
def _compute(name, heads, logits_of):
    from huggingface_hub import hf_hub_download
    from safetensors.numpy import load_file

    from examples.checkpoint import Tokenizer

    weights = jax.tree.map(np.float32, load_file(hf_hub_download(name, "model.safetensors")))
    tokenizer = Tokenizer(Path(hf_hub_download(name, "tokenizer.json")).parent)
    text = " ".join((_ROOT / "LICENSE").read_text().split() * 2)
    ids = np.array(tokenizer.encode(text, chat=False)[: TOKENS + 1])

    def loss_of(nudges, weights):
        """Each layer's nudge is added to its attention, and so gets that output's gradient."""
        operands = []

        def attend(*qkv):
            out = jax.nn.dot_product_attention(*qkv, is_causal=True) + nudges[len(operands)]
            operands.append(qkv)
            return out.reshape(TOKENS, -1)

        logits = jax.nn.log_softmax(logits_of(weights, ids[:-1], attend))
        loss = -logits[jnp.arange(TOKENS), ids[1:]].mean()
        return loss, (jnp.array(operands), loss)

    nudges = jnp.zeros((LAYERS, TOKENS, heads, DIM))
    d_outs, (operands, loss) = jax.jit(jax.grad(loss_of, has_aux=True))(nudges, weights)
    assert loss < 3, f"a trained model predicts this text, got a loss of {loss}"
    return jnp.concatenate([operands, d_outs[:, None]], axis=1)[:, :, None]


if __name__ == "__main__":
    for model in MODELS:
        _all_layers(model)
