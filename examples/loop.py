"""The training loop."""

import itertools
import time
from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np
import optax
from flax import nnx
from jax import lax
from jaxtyping import Array, Float32
from tqdm import tqdm

from examples.config import Config, TrainingConfig
from examples.mesh import make_mesh, of_batch, of_parameter
from examples.model import Attention, LanguageModel, next_byte_loss
from examples.packing import PAD_ID, Rows, batches

# The parameters are a flat list, which costs far less to pass at each step than an `nnx.State`.
State = tuple[list[Array], optax.OptState]
Step = Callable[[State, Rows], tuple[State, Float32[Array, ""]]]

_BAR_LAG = 4  # The bar shows a loss this many steps old, so the device never waits for the host.


class Run(NamedTuple):
    losses: Float32[np.ndarray, " steps"]
    tokens_per_second: float  # Without padding, and without compilation.


def first_state(config: Config) -> State:
    """Random parameters and a fresh optimizer, for either attention."""
    mesh = make_mesh(config.mesh)

    def draw() -> State:
        named = jax.tree.leaves_with_path(nnx.state(LanguageModel(config, "jaxmask")))
        parameters = [
            lax.with_sharding_constraint(x, of_parameter(mesh, path, x.shape)) for path, x in named
        ]
        return parameters, _optimizer(config.training).init(parameters)

    return jax.jit(draw)()


def train(config: Config, rows: Rows, state: State, attention: Attention) -> Run:
    """Trains from `state`, on batches that the config's seed fixes."""
    training = config.training
    # The state must stay as it lies, or the second step would compile again.
    layout = jax.tree.map(lambda x: x.sharding, state)
    shardings = layout, of_batch(make_mesh(config.mesh))
    step = jax.jit(
        make_step(config, attention), in_shardings=shardings, out_shardings=(layout, None)
    )
    # A step whose result is dropped, so that the clock starts after compilation.
    jax.block_until_ready(step(state, next(batches(rows, training.rows_per_batch, 0))))

    stream = itertools.islice(batches(rows, training.rows_per_batch, training.seed), training.steps)
    losses, tokens = [], 0
    with tqdm(stream, desc=attention, total=training.steps, unit="step", disable=None) as bar:
        start = time.perf_counter()
        for batch in bar:
            state, loss = step(state, batch)
            losses.append(loss)
            tokens += np.count_nonzero(batch.document_ids != PAD_ID)
            if len(losses) > _BAR_LAG and len(losses) % training.report_every == 0:
                bar.set_postfix(loss=f"{float(losses[-1 - _BAR_LAG]):.3f}", refresh=False)
        jax.block_until_ready(state)
        seconds = time.perf_counter() - start
    return Run(np.array(jax.device_get(losses)), float(tokens / seconds))


def make_step(config: Config, attention: Attention) -> Step:
    graph, shapes = nnx.split(nnx.eval_shape(lambda: LanguageModel(config, attention)))
    structure = jax.tree.structure(shapes)
    optimizer = _optimizer(config.training)

    def loss_of(parameters: list[Array], batch: Rows) -> Float32[Array, ""]:
        model = nnx.merge(graph, jax.tree.unflatten(structure, parameters))
        return next_byte_loss(model(batch), batch, config.mesh.balanced_shards)

    def step(state: State, batch: Rows) -> tuple[State, Float32[Array, ""]]:
        parameters, optimizer_state = state
        loss, gradients = jax.value_and_grad(loss_of)(parameters, batch)
        updates, optimizer_state = optimizer.update(gradients, optimizer_state, parameters)
        return (optax.apply_updates(parameters, updates), optimizer_state), loss

    return step


def _optimizer(training: TrainingConfig) -> optax.GradientTransformation:
    peak = training.learning_rate
    schedule = optax.warmup_cosine_decay_schedule(
        peak / 10, peak, training.steps // 10, training.steps, end_value=peak / 10
    )
    return optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(schedule, b2=0.95))
