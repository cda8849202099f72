"""`python -m tests.tools.samples PAGE`: runs a page's Python blocks in order, in one namespace.

A block that starts with `>>>` is a doctest. Pages get eight CPU devices, to shard over.
"""

import doctest
import sys
import types
import warnings
from pathlib import Path

from markdown_it import MarkdownIt

PYTHON = "python", "py", "pycon"


def blocks(page):
    """Each code block's language, the number of lines before its code, and the code."""
    for token in MarkdownIt().parse(page.read_text(encoding="utf-8")):
        if token.type in ("fence", "code_block"):
            yield token.info.partition(" ")[0], token.map[0] + 1, token.content


def run(page):
    module = sys.modules["sample"] = types.ModuleType("sample")  # Dataclasses look their own up.
    names, runner = vars(module), doctest.DocTestRunner(verbose=False, optionflags=doctest.ELLIPSIS)
    for language, line, code in blocks(page):
        if code.startswith(">>>"):
            test = doctest.DocTestParser().get_doctest(code, {}, page.name, str(page), line)
            test.globs = names
            runner.run(test, clear_globs=False)
        elif language in PYTHON:
            exec(compile("\n" * line + code, page, "exec"), names)
    return runner.failures


if __name__ == "__main__":
    import jax

    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 8)
    warnings.simplefilter("error", UserWarning)
    sys.exit(run(Path(sys.argv[1])) > 0)
