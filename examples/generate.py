"""Answers a batch of prompts with a Llama-style model, taking the likeliest token each time."""

import argparse
import sys
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Bool, Int32

from examples.checkpoint import CheckpointError, load
from examples.llama import Llama
from examples.prompts import PromptError, check
from examples.serving import serve, speculate

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


class _Progress(NamedTuple):
    cache: nnx.State
    tokens: Int32[Array, "batch max_tokens"]
    lengths: Int32[Array, " batch"]  # How many of a row's tokens are written.


def generate(
    model: Llama, prompts: Sequence[Sequence[int]], max_tokens: int, stop_ids: Sequence[int] = ()
) -> list[list[int]]:
    """The ids that follow each prompt: `max_tokens` of them, or up to and with a stop id."""
    check(model, prompts, max_tokens)
    tokens, valid = _left_padded(prompts)
    model = nnx.clone(model)  # The caches are donated, so the caller's model must not hold them.
    model.init_cache(len(prompts), capacity=tokens.shape[1] + max_tokens)
    graph, cache, weights = nnx.split(model, nnx.Cache, ...)

    first, cache = _next_token(graph, weights, cache, tokens, valid)
    answers = jnp.zeros((len(prompts), max_tokens), jnp.int32).at[:, 0].set(first)
    start = _Progress(cache, answers, lengths=jnp.ones(len(prompts), jnp.int32))
    end = _decode(graph, weights, start, jnp.array(stop_ids, jnp.int32))
    return [row[:n] for row, n in zip(end.tokens.tolist(), end.lengths.tolist(), strict=True)]


@partial(jax.jit, static_argnames="graph", donate_argnames="cache")
def _next_token(
    graph: nnx.GraphDef[Llama],
    weights: nnx.State,
    cache: nnx.State,
    tokens: Int32[Array, "batch T"],
    valid: Bool[Array, "batch T"],
) -> tuple[Int32[Array, " batch"], nnx.State]:
    """Reads whole prompts, or one token of each answer."""
    model = nnx.merge(graph, weights, cache)
    logits = model(tokens, valid)
    return logits.argmax(-1).astype(jnp.int32), nnx.state(model, nnx.Cache)


@partial(jax.jit, static_argnames="graph", donate_argnames="start")
def _decode(
    graph: nnx.GraphDef[Llama],
    weights: nnx.State,
    start: _Progress,
    stop_ids: Int32[Array, " stops"],
) -> _Progress:
    batch, max_tokens = start.tokens.shape
    rows = jnp.arange(batch)

    def latest(progress: _Progress) -> Int32[Array, " batch"]:
        return progress.tokens[rows, progress.lengths - 1]

    def is_running(progress: _Progress) -> Bool[Array, " batch"]:
        return (progress.lengths < max_tokens) & ~jnp.isin(latest(progress), stop_ids)

    def step(progress: _Progress) -> _Progress:
        cache, tokens, lengths = progress
        running = is_running(progress)
        new, cache = _next_token(graph, weights, cache, latest(progress)[:, None], running[:, None])
        # A stopped row writes past its length, where nothing is read.
        return _Progress(cache, tokens.at[rows, lengths].set(new), lengths + running)

    return jax.lax.while_loop(lambda progress: is_running(progress).any(), step, start)


def _left_padded(
    prompts: Sequence[Sequence[int]],
) -> tuple[Int32[np.ndarray, "batch T"], Bool[np.ndarray, "batch T"]]:
    """Padding on the left puts the last token of every prompt in the last column."""
    lengths = np.array([len(prompt) for prompt in prompts])
    valid = np.arange(lengths.max()) >= lengths.max() - lengths[:, None]
    tokens = np.zeros(valid.shape, np.int32)
    tokens[valid] = np.concatenate(prompts)
    return tokens, valid


METHODS = {"batch": generate, "queue": serve, "speculate": speculate}


def main(argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    args = parser.parse_args(argv)
    # Checked before the download, and before a chat template hides an empty prompt.
    if args.tokens < 1:
        parser.error(f"--tokens must be positive, got {args.tokens}.")
    if "" in args.prompts:
        parser.error(f"prompt {args.prompts.index('') + 1} is empty.")
    dtype = args.dtype or ("float32" if jax.default_backend() == "cpu" else "bfloat16")
    try:
        model, tokenizer, stop_ids = load(args.model, jnp.dtype(dtype))
        prompts = [tokenizer.encode(prompt, chat=not args.plain) for prompt in args.prompts]
        answers = METHODS[args.method](model, prompts, args.tokens, stop_ids)
    except (CheckpointError, PromptError) as error:
        parser.error(str(error))

    for prompt, answer in zip(args.prompts, answers, strict=True):
        print(f"> {prompt}\n{tokenizer.decode(answer)}\n")
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m examples.generate", description=__doc__)
    parser.add_argument("prompts", nargs="+", metavar="PROMPT", help="one or several")
    parser.add_argument(
        "--model",
        default=DEFAULT_MODEL,
        metavar="NAME_OR_FOLDER",
        help="a name on the Hugging Face hub, or a folder of its files (default: %(default)s)",
    )
    parser.add_argument(
        "--tokens",
        type=int,
        default=64,
        metavar="N",
        help="the most tokens in an answer (default: %(default)s)",
    )
    parser.add_argument(
        "--dtype",
        choices=["float32", "bfloat16"],
        help="of the weights and the caches (default: float32 on a CPU, bfloat16 elsewhere)",
    )
    parser.add_argument(
        "--method",
        choices=list(METHODS),
        default="batch",
        help="one padded batch, continuous batching on pages, or draft trees (default: batch)",
    )
    parser.add_argument(
        "--plain",
        action="store_true",
        help="continue each prompt as it is, without the model's chat template",
    )
    return parser


if __name__ == "__main__":
    sys.exit(main())
