"""Makes a CPU's programs call the emulator for each kernel. That takes JAX's private modules."""

import contextlib
import functools
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import jax
import jax.extend.core
from jax._src import callback
from jax._src.pallas import mpmd
from jax.experimental.mosaic.gpu import core as mosaic
from jax.experimental.mosaic.gpu import utils
from jax.experimental.mosaic.gpu.launch_context import KERNEL_ARG_ID_ATTR
from jax.extend.mlir import ir
from jax.interpreters import mlir

from jaxmask._src.backends import platforms
from jaxmask._src.core import device
from tests.support import cards
from tests.support.emulator import machine
from tests.support.emulator.memory import GlobalMemory
from tests.support.emulator.program import Program

_lower_kernel = mpmd._mpmd_map_mgpu_lowering
_lower_module = mosaic._mosaic_gpu_lowering_rule


@contextlib.contextmanager
def emulated():
    """The kernels are made for `cards.ARCHITECTURE`, with its tiles."""
    room = cards.CARDS[cards.ARCHITECTURE][1] << 10
    with (
        mock.patch.object(mpmd, "_mpmd_map_fallback_lowering", _lower_for_card),
        mock.patch.object(mosaic, "_mosaic_gpu_lowering_rule", _call_emulator),
        mock.patch.object(platforms, "refuse_kernels", lambda: None),
        mock.patch.dict(device.SHARED_MEMORY, {device.NOT_NVIDIA: room}),
    ):
        yield
        jax.effects_barrier()


def _lower_for_card(*args, **parameters):
    with jax.default_device(*cards.cards(1)):
        return _lower_kernel(*args, **parameters)


def _call_emulator(context, *args, **parameters):
    if context.module_context.platforms != ("cpu",):
        return _lower_module(context, *args, **parameters)
    launch, aliases = _launch_in(parameters["module"]), parameters["input_output_aliases"]
    sizes = launch.gridSizeX, launch.dynamicSharedMemorySize
    blocks, shared_bytes = (ir.IntegerAttr(x.owner.attributes["value"]).value for x in sizes)
    _name_buffers(launch)

    alone = jax.extend.core.Primitive("alone")
    alone.multiple_results = True
    alone.def_abstract_eval(lambda *_: context.avals_out)
    mlir.register_lowering(alone, functools.partial(_lower_module, **parameters))
    with ThreadPoolExecutor(1) as fresh:  # Another thread is under no mesh.
        text = fresh.submit(cards.ptx, alone.bind, *context.avals_in).result()
    program = Program.of(next(x for x in text.split(".version") if "mosaic_gpu_kernel" in x))
    assert shared_bytes < cards.CARDS[cards.ARCHITECTURE][1] << 10

    def run(*inputs):
        memory = GlobalMemory(inputs, context.avals_out, aliases)
        machine.run(program, blocks, shared_bytes, memory)
        return memory.outputs()

    types = context.avals_in, context.avals_out
    options = {"has_side_effect": False, "returns_token": False}
    return callback.emit_python_callback(context, run, None, args, *types, **options)[0]


def _launch_in(module):
    blocks = (block for function in module.body for x in function.regions for block in x.blocks)
    (launch,) = (x for block in blocks for x in block if x.operation.name == "gpu.launch")
    return launch


def _name_buffers(launch):
    """The kernel's parameters are in an order of their own, which these comments show."""
    buffers = [x for x in launch.operation.block if KERNEL_ARG_ID_ATTR in x.attributes]
    with ir.InsertionPoint.at_block_begin(launch.body.blocks[0]):
        for buffer in buffers:
            number = ir.IntegerAttr(buffer.attributes[KERNEL_ARG_ID_ATTR]).value
            utils.inline_ptx(f"// Buffer {number} is $0", utils.memref_ptr(buffer.result))
