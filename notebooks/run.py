"""Runs the notebooks on a CPU, and fails if one raises or warns."""

import argparse
import os
import sys
import time
from pathlib import Path

import nbformat
from nbclient import NotebookClient


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    every = sorted(Path(__file__).parent.glob("*.ipynb"))
    parser.add_argument("notebooks", nargs="*", type=Path, default=every, help="all by default")
    parser.add_argument("--save", action="store_true", help="keep the new outputs")
    args = parser.parse_args()
    os.environ["JAX_PLATFORMS"] = "cpu"
    # Matplotlib may say that it is building its font cache, which must not land in a notebook.
    import matplotlib.font_manager  # noqa: F401

    for path in args.notebooks:
        start, notebook = time.perf_counter(), nbformat.read(path, as_version=4)
        client = NotebookClient(notebook, timeout=600, record_timing=False, coalesce_streams=True)
        client.execute(cwd=path.parent)  # As Jupyter does.
        outputs = (output for cell in notebook.cells for output in cell.get("outputs", ()))
        if warnings := [output.text for output in outputs if output.get("name") == "stderr"]:
            sys.exit(f"{path.name} wrote to stderr:\n{''.join(warnings)}")
        if args.save:
            notebook.metadata.language_info = {"name": "python"}
            nbformat.write(notebook, path)
        print(f"{path.name}: {time.perf_counter() - start:.0f} s", flush=True)


if __name__ == "__main__":
    main()
