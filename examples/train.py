"""Trains a small byte-level language model on documents packed into rows."""

import argparse
import dataclasses
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import get_args

import jax
import numpy as np

import jaxmask as jm
from configs import ConfigError, checking, read
from examples.config import Config, TrainingConfig
from examples.loop import Run, first_state, train
from examples.mesh import make_mesh
from examples.model import Attention, compute_dtype, layer_masks
from examples.packing import PAD_ID, Rows, batches, pack
from examples.text import TextError, folder_documents, python_documents


def main(argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    args = parser.parse_args(argv)
    try:
        config = read(Config, args.config)
        if args.steps is not None:
            with checking(TrainingConfig):
                training = dataclasses.replace(config.training, steps=args.steps)
            config = dataclasses.replace(config, training=training)
        make_mesh(config.mesh)  # Too few devices are an error in the config.
        documents = folder_documents(args.text) if args.text else python_documents()
    except (ConfigError, TextError) as error:
        parser.error(str(error))

    rows = pack(documents, config.training.row_length, config.training.seed)
    print(f"{jax.devices()[0].device_kind}, jax {jax.__version__}, {compute_dtype(config.model)}")
    print(
        f"{len(documents):,} documents in {len(rows.tokens):,} rows of "
        f"{config.training.row_length:,} bytes, {np.mean(rows.document_ids == PAD_ID):.1%} padding",
        flush=True,
    )
    attentions = get_args(Attention) if args.attention == "both" else (args.attention,)
    if "jaxmask" in attentions:
        _print_backends(config, rows)
    state = first_state(config)
    runs = {attention: train(config, rows, state, attention) for attention in attentions}
    _print_runs(runs, config.training.report_every)
    if not all(np.isfinite(run.losses).all() for run in runs.values()):
        print("The loss is not finite.", file=sys.stderr)
        return 1
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m examples.train", description=__doc__)
    parser.add_argument("config", type=Path, help="a TOML file, such as configs/train-tiny.toml")
    parser.add_argument(
        "--text",
        type=Path,
        metavar="FOLDER",
        help="text files, a document in each (default: the source of Python's standard library)",
    )
    parser.add_argument("--steps", type=int, help="in place of the config's")
    parser.add_argument(
        "--attention",
        choices=[*get_args(Attention), "both"],
        default="jaxmask",
        help="dense is Flax's own module; both trains the same model on each, and compares them",
    )
    return parser


def _print_backends(config: Config, rows: Rows) -> None:
    model, training = config.model, config.training
    ids = next(batches(rows, training.rows_per_batch, training.seed)).document_ids
    query, key = (
        jax.ShapeDtypeStruct((*ids.shape, heads, model.head_dim), compute_dtype(model))
        for heads in (model.heads, model.kv_heads)
    )
    for name, mask in zip(("window", "global"), layer_masks(ids, model.window), strict=True):
        print(f"{name} layers, first batch: {jm.explain(query, key, key, mask)}", flush=True)


def _print_runs(runs: dict[str, Run], report_every: int) -> None:
    losses = np.stack([run.losses for run in runs.values()], axis=1)
    print("\n" + f"{'step':>8}" + "".join(f"{name + ' loss':>14}" for name in runs))
    for step, row in enumerate(losses, 1):
        if step in (1, len(losses)) or step % report_every == 0:
            print(f"{step:>8}" + "".join(f"{loss:>14.4f}" for loss in row))
    print(f"{'tokens/s':>8}" + "".join(f"{run.tokens_per_second:>14,.0f}" for run in runs.values()))
    if len(runs) > 1:
        gaps = np.ptp(losses, axis=1)
        print(f"largest gap between the losses: {gaps.max():.2g}, at step {gaps.argmax() + 1}")


if __name__ == "__main__":
    sys.exit(main())
