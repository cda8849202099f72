"""Shows how jaxmask's temporaries grow with the tokens. It compiles, and runs nothing."""

import argparse
from collections.abc import Sequence

import jax

from benchmarks import ours
from benchmarks.cases import Case
from configs.reader import ConfigError

_WINDOW, _HEADS, _KV_HEADS, _DIM = 1024, 8, 2, 128


def windowed_documents(tokens: int) -> Case:
    # The ids are traced, so the documents' lengths cannot change the program.
    dtype = "float32" if jax.default_backend() == "cpu" else "bfloat16"
    sizes = 1, tokens, _HEADS, _KV_HEADS, _DIM
    return Case("window-docs", *sizes, dtype=dtype, window=_WINDOW, docs=(3000,))


def temporary_bytes(case: Case) -> int:
    """What forward plus backward needs beyond its inputs, its output and its gradients."""
    contender = ours.contender(case)
    arguments = case.operands(), jax.eval_shape(contender.mask_inputs)
    compiled = jax.jit(contender.forward_backward).lower(*arguments).compile()
    return compiled.memory_analysis().temp_size_in_bytes


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.memory", description=__doc__)
    parser.add_argument(
        "--tokens", type=int, nargs=2, default=(100_000, 1_000_000), metavar=("FEW", "MANY")
    )
    try:
        few, many = cases = [windowed_documents(n) for n in parser.parse_args(argv).tokens]
    except ConfigError as error:
        parser.error(str(error))

    print(f"{jax.devices()[0].device_kind}, jax {jax.__version__}, {ours.implementation(many)}")
    print(
        f"Forward plus backward, a window of {_WINDOW:,} over packed documents, "
        f"{_HEADS} query and {_KV_HEADS} key heads of {_DIM}, {many.dtype}"
    )
    print(f"{'tokens':>10}{'temporaries':>16}{'in float32 queries':>21}")
    sizes = []
    for case in cases:
        sizes.append(temporary_bytes(case))
        queries = sizes[-1] / (4 * case.operands()[0].size)
        print(f"{case.tokens:>10,}{sizes[-1] / 1e6:>13,.1f} MB{queries:>21.2f}", flush=True)
    print(
        f"{many.tokens / few.tokens:g} times the tokens take "
        f"{sizes[1] / sizes[0]:.2f} times the temporaries."
    )


if __name__ == "__main__":
    main()
