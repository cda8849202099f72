"""Heads above 256 dims: a cluster of two blocks has the same tokens, and each has half of the dims.

A product over the dims is then the sum of the two blocks' parts, which they swap through shared
memory. All else runs as for a head of half the size, and both blocks get the same weights.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float

from jaxmask._src.backends.gpu.common import mailboxes, threads
from jaxmask._src.backends.gpu.common.fragments import MATRIX, Ref
from jaxmask._src.backends.gpu.common.intrinsics import REF, inline, run
from jaxmask._src.backends.gpu.common.support import is_halved
from jaxmask._src.backends.gpu.common.threads import CHUNK, NUMBER, Memory, Number, value
from jaxmask._src.backends.gpu.sm90 import barriers
from jaxmask._src.backends.gpu.sm90.warpgroups import CONSUMERS

COLUMNS = 32  # Of one swap. Shared memory has no room for more.


def own_dims(x: Ref, width: int) -> Any:
    """Those of a head that go into a block's buffers of this width."""
    return pl.ds(lax.axis_index("half") * width, width) if x.shape[3] > width else slice(None)


class Halves(NamedTuple):
    """Each consumer has two mailboxes, and takes turns with them: `send`, and then `whole`.

    So none is overwritten too early: its reader has sent the other's contents since.
    """

    mailboxes: Ref
    arrived: Ref

    @classmethod
    def of(cls, q: Array) -> "Halves | None":
        count = 2 * CONSUMERS
        own = mailboxes.of(count, COLUMNS), plgpu.Barrier(num_barriers=count)
        return cls(*own) if is_halved(q.shape[3]) else None

    def send(self, part: Array, consumer: Array | int, turn: Array | int) -> Array:
        """To the other block. Gives `part` back, for `whole`."""
        index = _mailbox(consumer, turn)

        def post(_: Any, x: Any, mailbox: Memory, barrier: Number, other: Number) -> None:
            def of_other(place: Any) -> Any:
                ptx = "mapa.shared::cluster.u32 $0, $1, $2;"
                return run(ptx, place, value(other), result_types=threads.word())

            own = mailboxes.own_place(mailbox)
            ends, strips = (of_other(own), of_other(value(barrier))), x.registers.reshape(-1, 2)
            for n, pairs in enumerate(strips):
                store = "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32"
                ptx = f"{store} [$0 + {n * threads.pitch(mailbox)}], {{$2, $3, $4, $5}}, [$1];"
                run(ptx, *ends, *threads.elements(pairs[0]), *threads.elements(pairs[1]))
            size = len(strips) * CHUNK
            run(f"mbarrier.arrive.expect_tx.shared.b64 _, [$0], {size};", value(barrier))

        numbers = barriers.address(self.arrived, index), 1 - lax.axis_index("half")
        inline(post, (MATRIX, REF, NUMBER, NUMBER))(part, self.mailboxes.at[index], *numbers)
        return part

    def whole(self, part: Array, consumer: Array | int, turn: Array | int) -> Array:
        """Waits for the other block's part, and gives the sum."""
        index = _mailbox(consumer, turn)
        plgpu.barrier_wait(self.arrived.at[index])
        return part + mailboxes.collect(self.mailboxes.at[index])


def _mailbox(consumer: Array | int, turn: Array | int) -> Array:
    return jnp.int32(2 * consumer + (turn & 1))


def joined(
    halves: Halves | None, part: Float[Array, "rows columns"], consumer: Array
) -> Float[Array, "rows columns"]:
    """A product over all dims. It takes a turn for every `COLUMNS`."""
    if halves is None:
        return part
    chunks = enumerate(part[:, n : n + COLUMNS] for n in range(0, part.shape[1], COLUMNS))
    wholes = [halves.whole(halves.send(x, consumer, n), consumer, n) for n, x in chunks]
    return jnp.concatenate(wholes, axis=1)
