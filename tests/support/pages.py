"""Takes recipes from the manual, so that tests run them as they are written there."""

import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

import jaxmask as jm
from tests.tools import samples

DOCS = Path(__file__).parents[2] / "docs"


def row(page, left):
    """The pieces of code in the second cell of the one row whose first cell starts with `left`."""
    lines = (DOCS / page).read_text(encoding="utf-8").replace(r"\|", "\0").splitlines()
    rows = [line.split("|") for line in lines if line.startswith(f"| {left}")]
    (cells,) = (cells for cells in rows if len(cells) == 4)
    return [code.replace("\0", "|") for code in re.findall("`(.+?)`", cells[2])]


def recipe(left, /, **names):
    """The value of the first piece of code in a row of the page on migrating."""
    return eval(row("migrating.md", left)[0], vars(jm) | {"jnp": jnp}, names)


def block(page, marker, *, until=None, **names):
    """The names after running the one block that holds `marker`, or its part before `until`."""
    (code,) = (code for *_, code in samples.blocks(DOCS / page) if marker in code)
    names |= {"jax": jax, "jnp": jnp, "np": np, "jm": jm}
    exec(code[: code.index(until)] if until else code, names)
    return names
