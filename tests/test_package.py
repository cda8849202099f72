"""The package as a fresh interpreter meets it."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

import jaxmask as jm


def python(*arguments):
    root = Path(__file__).parents[1]
    done = subprocess.run([sys.executable, *arguments], cwd=root, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_flax_is_loaded_only_by_the_module_that_needs_it():
    report = "print('flax' in sys.modules)"
    printed = python("-c", f"import sys, jaxmask; {report}; jaxmask.nnx; {report}")
    assert printed.split() == ["False", "True"]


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
