"""The two built-in masks on which the options are timed."""

import dataclasses

import jaxmask as jm
from benchmarks.cases import Case


def causal_and_window(case: Case) -> list[Case]:
    window = min(1024, case.tokens // 4)
    return [
        dataclasses.replace(case, name="causal"),
        dataclasses.replace(case, name=f"window {window:,}", window=window),
    ]


def mask(case: Case) -> jm.Mask:
    return jm.sliding_window(case.window) if case.window else jm.causal()
