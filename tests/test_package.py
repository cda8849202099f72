"""The package as a fresh interpreter meets it."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

import jaxmask as jm
from tests.support.compiling import users_environment
from tests.tools import public_names


def python(*arguments):
    where = {"cwd": Path(__file__).parents[1], "env": users_environment()}
    done = subprocess.run([sys.executable, *arguments], capture_output=True, text=True, **where)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_importing_touches_no_device_and_loads_neither_flax_nor_matplotlib():
    script = """
import sys, jaxmask
from jax._src import xla_bridge

def report():
    print(xla_bridge.backends_are_initialized(), 'flax' in sys.modules, 'matplotlib' in sys.modules)

report()
str(jaxmask.causal().show(1, 1)), jaxmask.nnx
report()
"""
    assert python("-c", script).splitlines() == ["False False False", "True True False"]


def test_the_public_names_and_signatures_are_the_promised_ones():
    promised = public_names.PINNED.read_text().splitlines()
    assert public_names.current() == promised, "If meant, run `python -m tests.tools.public_names`."


def test_nothing_else_is_public():
    assert {name for name in vars(jm) if name[0] != "_"} - {"linen", "nnx"} == set(jm.__all__)
    files = Path(jm.__file__).parent.iterdir()
    assert {path.stem for path in files if path.name[0] != "_"} == {"linen", "nnx", "py", "tiling"}


def test_unknown_names_raise():
    with pytest.raises(AttributeError, match="casual"):
        _ = jm.casual


@pytest.mark.slow
def test_the_main_job_reports_backend_tiles_error_and_time():
    printed = python("-m", "jaxmask")
    assert re.search(r"backend: (pallas|blockwise), because", printed)
    assert re.search(r"^│▒▒[· ]+│$", printed, re.MULTILINE), "the picture's first row"
    assert printed.count("skipped\n") == 2, "the picture's legend and counts, once"
    errors = re.search(r"output (\S+), dq (\S+), dk (\S+), dv (\S+)", printed)
    assert errors and all(0 < float(error) < 0.02 for error in errors.groups())
    assert re.search(r"jaxmask [\d.]+ ms, jax\.nn .* [\d.]+ ms", printed)
