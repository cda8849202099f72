"""Gives `Mask` the methods that need its subclasses, or the layers above it."""

from typing import Any

from jaxmask._src.api.plan import make_plan
from jaxmask._src.drawing import request, text
from jaxmask._src.masks.base import METHODS
from jaxmask._src.masks.combinations import Inverse, Positioned, both, one_of
from jaxmask._src.masks.packed import pack


def _plot(*arguments: Any) -> Any:
    from jaxmask._src.drawing import figure  # It loads matplotlib.

    return figure.plot(*arguments)


vars(METHODS).update(both=both, one_of=one_of, invert=Inverse, position=Positioned)
vars(METHODS).update(pack=pack, plan=make_plan, request=request.check, plot=_plot, show=text.show)
