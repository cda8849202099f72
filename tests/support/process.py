"""One of two hosts: `python -m tests.support.process PORT INDEX`. It checks its own shards."""

import sys

import jax
import numpy as np
from jax.sharding import AxisType

import jaxmask as jm
from tests.support import data, oracle, rules


def main(port, index):
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 2)
    address = f"127.0.0.1:{port}"
    jax.distributed.initialize(
        address, 2, index, cluster_detection_method="deactivate", coordinator_bind_address=address
    )
    from tests.support.meshes import (
        compiled,
        make_mesh,
        placed,
        put,  # It asks for the devices.
    )

    x, ids = data.inputs(np.float32, 200, batch=(2,), heads=4, kv_heads=2), data.documents(30, 170)
    exact = oracle.attention(
        *x[:3], (rules.causal() & rules.segments(ids)).visible(200, 200), d_out=x.d_out
    )
    for kind in (AxisType.Explicit, AxisType.Auto):
        # The mesh's first axis crosses the hosts.
        for spec in (("hosts", None, "local"), ("local", "hosts"), (None, ("hosts", "local"))):
            mesh = make_mesh(kind, hosts=2, local=2)
            mask = jm.causal() & jm.segments(put(mesh, ids, spec[1]))
            program, arguments = compiled(placed(mesh, x, spec), mask)
            for got, right in zip(program(*arguments)[:5], exact, strict=False):
                assert not got.is_fully_addressable
                for shard in got.addressable_shards:
                    np.testing.assert_allclose(shard.data, right[shard.index], atol=2e-5)
            print("equal:", kind.name, spec, flush=True)
    jax.distributed.shutdown()


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
