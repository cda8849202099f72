"""`python -m tests.tools.public_names`: makes today's public names and signatures the promise.

Read the difference in public_names.txt before committing it: a line that goes may break users.
"""

import dataclasses
from pathlib import Path

import jaxmask as jm
from docs.make_api import entries

PINNED = Path(__file__).with_suffix(".txt")


def current():
    calls = [
        name if parameters is None else f"{name}({', '.join(parameters)})"
        for name, parameters, *_ in entries()
    ]
    fields = [f"Explanation.{field.name}" for field in dataclasses.fields(jm.Explanation)]
    stored = "key", "value", "indices", "lengths", "appended", "overflowed", "capacity", "ring"
    fields += [f"KVCache.{x.name}" for x in dataclasses.fields(jm.KVCache) if x.name in stored]
    return sorted(calls + fields)


if __name__ == "__main__":
    PINNED.write_text("\n".join(current()) + "\n")
