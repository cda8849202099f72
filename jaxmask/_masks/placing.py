"""Where the queries are, when one part of a combination says so and others do not."""

from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

from jaxtyping import Array, Int32

from jaxmask._masks.frame import Frame
from jaxmask._masks.terms import Term


class Placing(NamedTuple):
    """A part that does not line the last query up with the last key."""

    means: str  # How it says so.
    # The queries' places among the keys. They hold for the other parts too; nothing else does.
    slots: Int32[Array, "*batch T"] | None = None


def placed(frame: Frame, placings: Iterable[Placing]) -> tuple[Frame, list[Term]]:
    """The frame for the parts of a combination, and terms that hide the queries it lacks."""
    queries, placings = frame.queries, list(placings)
    slots = [placing.slots for placing in placings if placing.slots is not None]
    if len(slots) == 1:
        at = frame.per_token("cache_positions", slots[0], queries)
        queries = replace(queries, slots=at, moved_by=None)
        if queries.given_positions is not None:
            return replace(frame, queries=queries), []
        frame = replace(frame, queries=replace(queries, given_positions=at))
        return frame, [frame.only(frame.queries, at >= 0, padding=True)]
    # With as many queries as keys, nothing has to be lined up: a token's index is its position.
    is_in_doubt = slots or (placings and queries.count != frame.keys.count)
    if is_in_doubt and queries.given_positions is None:
        means = "several from_attention_mask" if slots else placings[0].means
        frame = replace(frame, queries=replace(queries, moved_by=means))
    return frame, []
