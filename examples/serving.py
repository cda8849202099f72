"""Two ways to the tokens of `generate`: continuous batching on pages, and draft trees."""

import collections
from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import numpy as np
from flax import nnx
from jaxtyping import Array, Int32

import jaxmask as jm
from examples.llama import Llama
from examples.prompts import PromptError, check

Ids = Sequence[int]
_CHUNK = 16  # Prompts come in chunks of one size, so that none needs a program of its own.


@partial(jax.jit, static_argnames="graph", donate_argnames="caches")
def _likeliest(
    graph: nnx.GraphDef[Llama], weights: nnx.State, caches: nnx.State, ids: Array, **tokens: Any
) -> tuple[Int32[Array, "batch T"], nnx.State]:
    model = nnx.merge(graph, weights, caches)
    return model.logits(model.states(ids, **tokens)).argmax(-1), nnx.state(model, nnx.Cache)


@partial(jax.jit, static_argnames="method", donate_argnames="caches")
def _edited(caches: nnx.State, method: Any, argument: Array) -> nnx.State:
    return jm.map_caches(lambda cache: method(cache, argument), caches)


class _Runner:
    """A model's caches, and the calls that change them."""

    def __init__(self, model: Llama, rows: int, capacity: int, **kind: Any) -> None:
        model = nnx.clone(model)
        model.init_cache(rows, capacity, **kind)
        self._graph, self._caches, self._weights = nnx.split(model, nnx.Cache, ...)

    def feed(self, rows: Sequence[Ids], size: int, **tree: Any) -> list[list[int]]:
        """Up to `size` tokens for each row. Gives the likeliest to follow each."""
        ids = np.array([[*row, *[0] * (size - len(row))] for row in rows], np.int32)
        valid = np.arange(size) < np.array([[len(row)] for row in rows])
        given = self._graph, self._weights, self._caches, ids
        following, self._caches = _likeliest(*given, valid=valid, **tree)
        return [x[: len(row)] for x, row in zip(following.tolist(), rows, strict=True)]

    def edit(self, method: Any, argument: Any) -> None:
        self._caches = _edited(self._caches, method, np.asarray(argument))


def serve(
    model: Llama,
    prompts: Sequence[Ids],
    max_tokens: int,
    stop_ids: Ids = (),
    *,
    rows: int = 2,
    pages: int | None = None,
    page_size: int = 16,
) -> list[list[int]]:
    """A row takes the next prompt as soon as it has answered one, and the pool has room."""
    check(model, prompts, max_tokens)
    needs = [-(-(len(prompt) + max_tokens) // page_size) for prompt in prompts]
    free = sum(sorted(needs)[-rows:]) if pages is None else pages
    if max(needs) > free:
        raise PromptError(f"a prompt and its answer need {max(needs)} pages, got {free} pages.")
    runner = _Runner(model, rows, max(needs) * page_size, pages=free, page_size=page_size)
    queue, answers = collections.deque(range(len(prompts))), [[] for _ in prompts]
    running: dict[int, int] = {}  # From a row to its prompt's number.
    unread: list[Ids] = [[] for _ in range(rows)]
    while queue or running:
        for row in range(rows):
            if row not in running and queue and needs[queue[0]] <= free:
                running[row] = number = queue.popleft()
                unread[row], free = prompts[number], free - needs[number]
        size = 1 if max(map(len, unread)) == 1 else _CHUNK
        following = runner.feed([ids[:size] for ids in unread], size)
        unread = [ids[size:] for ids in unread]
        for row, number in [*running.items()]:
            if unread[row]:
                continue
            answers[number].append(token := following[row][-1])
            if token in stop_ids or len(answers[number]) == max_tokens:
                runner.edit(jm.Cache.reset, np.arange(rows) == row)
                free += needs[running.pop(row)]
            else:
                unread[row] = [token]
    return answers


def speculate(
    model: Llama, prompts: Sequence[Ids], max_tokens: int, stop_ids: Ids = (), *, nodes: int = 8
) -> list[list[int]]:
    """Checks a tree of guesses in each call, and keeps the path that the model agrees with."""
    check(model, prompts, max_tokens)
    runner, answers = _Runner(model, 1, max(map(len, prompts)) + max_tokens + nodes), []
    for prompt in prompts:
        runner.edit(jm.Cache.reset, True)
        for start in range(0, len(prompt) - 1, _CHUNK):
            runner.feed([prompt[:-1][start : start + _CHUNK]], _CHUNK)
        answer: list[int] = []
        while len(answer) < max_tokens and not {*answer} & {*stop_ids}:
            ids, parents = drafts([*prompt, *answer], nodes)
            tree = np.array([parents + [-1] * (nodes - len(ids))])
            (following,), path = runner.feed([ids], nodes, parents=tree), [0]
            for node in range(1, len(ids)):
                if parents[node] == path[-1] and ids[node] == following[path[-1]]:
                    path.append(node)
            runner.edit(jm.Cache.keep, np.isin(np.arange(nodes), path))
            answer += [following[node] for node in path]
        stops = [n + 1 for n, token in enumerate(answer) if token in stop_ids]
        answers.append(answer[: min([max_tokens, *stops])])
    return answers


def drafts(text: Ids, nodes: int, depth: int = 4) -> tuple[list[int], list[int]]:
    """The ids and parents of a tree: the last token, then what has followed it before."""
    known = {(-1, text[-1]): 0}  # From a parent and an id to the node.
    for place in reversed([n for n, token in enumerate(text) if token == text[-1]]):
        node = 0
        for token in text[place + 1 : place + 1 + depth]:
            if (node, token) not in known and len(known) == nodes:
                break
            node = known.setdefault((node, token), len(known))
    return [token for _, token in known], [parent for parent, _ in known]
