"""Times a training step of the example's model on jaxmask's attention and on Flax's dense one.

Both start from the same parameters and see the same batches, each in a process of its own.
"""

import argparse
import functools
import itertools
import math
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, get_args

import jax

from benchmarks import command, jobs
from benchmarks.report import machine
from configs import read, require
from examples.config import Config
from examples.loop import first_state, make_step
from examples.model import Attention, compute_dtype
from examples.packing import batches, pack
from examples.text import python_documents

_LOSS_TOLERANCE = 1e-3  # Relative. A mean over all the tokens hides most of bfloat16's rounding.


class Row(NamedTuple):
    milliseconds: float
    step_bytes: int  # The compiled step's arguments, results and temporaries.
    peak_bytes: int | None  # The allocator's, which counts the autotuner's buffers too.
    losses: list[float]


def main(argv: Sequence[str] | None = None) -> int:
    jobs.share_the_device()
    parser = argparse.ArgumentParser(prog="python -m benchmarks.model", description=__doc__)
    command.add_config(parser, gpu="benchmark-model.toml", cpu="train-tiny.toml")
    parser.add_argument("--dtype", choices=["bfloat16", "float32"], help="in place of the config's")
    parser.add_argument("--tokens", type=int, help="of a row; a batch keeps its number of tokens")
    args = parser.parse_args(argv)
    with command.usage_errors(parser):
        config = _changed(read(Config, args.config), args.dtype, args.tokens)

    print(_header(config), flush=True)
    work = {name: functools.partial(prepare, config, name) for name in get_args(Attention)}
    rows = {}
    for name, row in command.successes(jobs.run_in_processes(work)):
        rows[name] = row
        print(_line(name, row), flush=True)
    if len(rows) < len(work):
        return 1
    own, dense = rows["jaxmask"], rows["dense"]
    print(
        f"Dense attention takes {dense.milliseconds / own.milliseconds:.2f} times the time and "
        f"{dense.step_bytes / own.step_bytes:.2f} times the step's memory."
    )
    if not math.isclose(own.losses[0], dense.losses[0], rel_tol=_LOSS_TOLERANCE):
        print("The first losses differ.", file=sys.stderr)
        return 1
    return 0


def _changed(config: Config, dtype: Any, tokens: int | None) -> Config:
    model, training = config.model, config.training
    if tokens is not None:
        total = training.row_length * training.rows_per_batch
        require(tokens > 1 and total % tokens == 0, f"--tokens must divide {total}, got {tokens}.")
        training = replace(training, row_length=tokens, rows_per_batch=total // tokens)
    return replace(config, model=replace(model, dtype=dtype or model.dtype), training=training)


def prepare(config: Config, attention: Attention) -> list[Callable[[], Row]]:
    if attention == "dense":
        # Its temporaries are one block, which a pool grown in pieces by the autotuner may lack.
        jobs.take_the_device()
    training = config.training
    rows = pack(python_documents(), training.row_length, training.seed)
    stream = batches(rows, training.rows_per_batch, training.seed)
    all_batches = jax.device_put(list(itertools.islice(stream, training.steps)))
    first = first_state(config)
    lowered = jax.jit(make_step(config, attention), donate_argnums=0).lower(first, all_batches[0])

    def measure() -> Row:
        step = lowered.compile()  # In its turn, so that nothing disturbs the autotuner.
        state, seconds, losses = first, [], []
        for batch in all_batches:
            began = time.perf_counter()
            state, loss = jax.block_until_ready(step(state, batch))
            seconds.append(time.perf_counter() - began)
            losses.append(float(loss))
        sizes = step.memory_analysis()
        results = sizes.output_size_in_bytes - sizes.alias_size_in_bytes
        return Row(
            1e3 * statistics.median(seconds),
            sizes.argument_size_in_bytes + results + sizes.temp_size_in_bytes,
            (jax.devices()[0].memory_stats() or {}).get("peak_bytes_in_use"),
            losses,
        )

    return [measure]


def _header(config: Config) -> str:
    model, training = config.model, config.training
    return (
        f"{machine()}. {model.layers} layers of width {model.width:,}, {model.heads} query and "
        f"{model.kv_heads} key heads of {model.head_dim}, {compute_dtype(model)}.\n"
        f"Batch {training.rows_per_batch} of {training.row_length:,} packed tokens; "
        f"the median of {training.steps} steps. The peak includes compiling.\n"
        f"{'attention':<10}{'ms a step':>10}{'step memory':>14}{'peak memory':>14}"
        f"{'first loss':>12}{'last loss':>12}"
    )


def _line(name: str, row: Row) -> str:
    step, peak = (f"{n / 1e6:,.0f} MB" if n else "-" for n in (row.step_bytes, row.peak_bytes))
    return (
        f"{name:<10}{row.milliseconds:>10.2f}{step:>14}{peak:>14}"
        f"{row.losses[0]:>12.5f}{row.losses[-1]:>12.5f}"
    )


if __name__ == "__main__":
    sys.exit(main())
