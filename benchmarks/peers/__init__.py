"""The libraries that jaxmask is timed against, each called in its best ordinary way.

A peer is an `Entrant`, listed in `PEERS`. It raises `CannotRun` for a case that it has no way to
serve, and imports what may not be installed inside itself.
"""

import functools
import importlib
import os
from typing import Any

import jax

from benchmarks.cases import Case
from benchmarks.contender import CannotRun, Entrant, Entry
from benchmarks.peers import flash_attention, jax_nn, tokamax_mosaic
from benchmarks.peers.common import require_no


def _in_torch(module: str, case: Case) -> Entry:
    # Otherwise every job starts a compiler process for each core, and each of those imports torch.
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
    from benchmarks.peers import in_torch

    in_torch.require_gpu()
    return importlib.import_module(f"{__name__}.{module}").entry(case, "cuda")


flex = functools.partial(_in_torch, "flex_attention")


def _on_nvidia(entrant: Entrant, *, takes_any_mask: bool = False) -> Entrant:
    """Unlike a closure, the result can be pickled."""
    return functools.partial(_enter_on_nvidia, entrant, takes_any_mask)


def _enter_on_nvidia(entrant: Entrant, takes_any_mask: bool, case: Case) -> Any:
    if not takes_any_mask:
        require_no(case, "blocks", "dilation", why="not tried with")
    if "cuda" not in jax.devices()[0].client.platform_version.lower():
        raise CannotRun("needs an NVIDIA GPU")
    return entrant(case)


PEERS: dict[str, Entrant] = {
    "cudnn": _on_nvidia(jax_nn.cudnn),
    "fa3": _on_nvidia(flash_attention.contenders),
    "tokamax": _on_nvidia(tokamax_mosaic.contenders),
    "fa2": _on_nvidia(functools.partial(_in_torch, "flash_attention_2")),
    "sdpa": _on_nvidia(functools.partial(_in_torch, "sdpa")),
    "flex": _on_nvidia(flex, takes_any_mask=True),
    "xla": jax_nn.xla,  # Last, because its autotuning may take all the memory that is left.
}
