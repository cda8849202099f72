"""Runs a grid. The threads that stand at the earliest instruction, and may go on, go together."""

import functools
import re

import numpy as np

from tests.support.emulator import arithmetic
from tests.support.emulator.arithmetic import TYPES
from tests.support.emulator.memory import Fault, SharedMemory

_THREADS_AT_ONCE = 4096


def run(program, blocks, shared_bytes, memory):
    at_once = _THREADS_AT_ONCE // program.threads
    with np.errstate(all="ignore"):
        for first in range(0, blocks, at_once):
            _run_blocks(program, np.arange(first, blocks)[:at_once], memory, shared_bytes)


def _run_blocks(program, blocks, memory, shared_bytes):
    shared = SharedMemory(len(blocks), program.threads, shared_bytes)
    block, thread = np.meshgrid(blocks, np.arange(program.threads), indexing="ij")
    registers = {"%ctaid.x": np.uint32(block.ravel()), "%tid.x": np.uint32(thread.ravel())}
    for parameter, buffer in program.buffers.items():
        registers[parameter] = np.full(block.size, memory.pointers[buffer])
    places, end = np.zeros(block.size, int), len(program.segments)
    at_barrier = np.array([x.together == "block" for x in program.segments] + [False])
    while len(waiting := np.unique(places[places < end])):
        for place in waiting[~at_barrier[waiting]]:
            size = 32 if (segment := program.segments[place]).together == "warp" else 1
            if (ready := (places == place).reshape(-1, size).all(1)).any():
                break
        else:
            # A block's warps may meet at different barriers, but a warp's threads may not.
            warps = places.reshape(len(blocks), -1, 32)
            met = (at_barrier[warps] & (warps == warps[..., :1])).all((1, 2))
            if not met.any():
                raise Fault("threads wait for others that never come")
            shared.barrier(np.flatnonzero(met))
            warps[met] += 1
            continue
        group = _Group(np.flatnonzero(ready.repeat(size)), registers, memory, shared)
        places[group.threads] = place + 1
        for instruction in segment.instructions:
            if instruction.name in ("bra", "ret"):
                target = program.labels[instruction.operands[0]] if instruction.operands else end
                places[group.threads[group.chosen(instruction)]] = target
            else:
                group.execute(instruction)
        for name in program.lasting & group.written:
            if name not in registers:
                registers[name] = _unset(name, len(places))
            registers[name][group.threads] = group.values[name]
    shared.close()


@functools.cache
def _type_of(register):
    """None for one that inline code declares."""
    kind = {"%p": "pred", "%rs": "b16", "%r": "b32", "%rd": "b64"}.get(
        register.rstrip("0123456789")
    )
    return TYPES.get(kind)


def _unset(register, count):
    return np.full(count, -1).astype(_type_of(register))


@functools.cache
def _constant(text, kind, count):
    if re.fullmatch("0[fFdD][0-9a-fA-F]{8,}", text):
        number = int(text[2:], 16)
    else:
        number = 0 if "dynamic_shmem" in text else int(text.rstrip("U"), 0)
    return _as(np.full(count, number % 2**64, np.uint64), TYPES[kind])


def _as(values, dtype):
    """The same bits. A wider register extends them, and a narrower type takes the lowest."""
    if dtype.kind == "b":
        return values.astype(bool, copy=False)
    if values.itemsize != dtype.itemsize:
        integers = values if values.dtype.kind == "i" else values.view(f"u{values.itemsize}")
        values = integers.astype(f"u{dtype.itemsize}")
    return values.view(dtype)


class _Group:
    """Threads on their way through one segment."""

    def __init__(self, threads, registers, memory, shared):
        self.threads, self.values, self.written = threads, {}, set()
        self._registers, self._memory, self._shared = registers, memory, shared

    def chosen(self, instruction):
        if instruction.guard is None:
            return slice(None)
        return self._read(instruction.guard, "pred") ^ instruction.is_negated

    def execute(self, instruction):
        name, options, operands, *_ = instruction
        chosen = self.chosen(instruction)
        try:
            if method := getattr(self, f"_do_{name}", None):
                results = method(options, operands, chosen)
            else:
                results = arithmetic.compute(name, options, operands[1:], self._read)
        except Exception as error:
            raise Fault(f"{error!r} in `{instruction.text}`") from error
        if results is None:
            return
        for register, values in zip(_listed(operands[0]), _listed(results), strict=True):
            values = _as(values, _type_of(register) or values.dtype)
            if instruction.guard is not None:
                values = np.where(chosen, values, _as(self._held(register), values.dtype))
            self.values[register] = values
            self.written.add(register)

    def _held(self, register):
        if register not in self.values:
            whole = self._registers.get(register)
            own = _unset(register, len(self.threads)) if whole is None else whole[self.threads]
            self.values[register] = own
        return self.values[register]

    def _read(self, operand, kind):
        if operand[0] in "%[" or operand in self.values:
            return _as(self._held(operand), TYPES[kind])
        return _constant(operand, kind, len(self.threads))

    def _joined(self, operands, kind):
        """Each thread's bytes of several registers, as one item."""
        parts = np.stack([self._read(x, kind) for x in _listed(operands)], axis=1)
        return parts.view(f"V{parts[0].nbytes}").ravel()

    def _address(self, operand):
        base, _, offset = operand[1:-1].partition("+")
        return self._read(base, "s64") + int(offset or 0)

    def _space(self, options):
        return self._shared if any(x.startswith("shared") for x in options) else self._memory

    def _do_mov(self, options, operands, _):
        (to, source), kind = operands, options[-1]
        if isinstance(source, list):
            return self._joined(source, f"b{int(kind[1:]) // len(source)}").view(TYPES[kind])
        values = self._read(source, kind)
        if isinstance(to, list):
            return list(values.view(f"u{values.itemsize // len(to)}").reshape(-1, len(to)).T.copy())
        return values

    def _do_ld(self, options, operands, chosen):
        if options[0].startswith("param"):
            return self._read(operands[1], "b64")
        results = np.zeros((len(self.threads), len(_listed(operands[0]))), TYPES[options[-1]])
        where, size = (self.threads[chosen], self._address(operands[1])[chosen]), results[0].nbytes
        results.view(f"V{size}").ravel()[chosen] = self._space(options).read(*where, size)
        return list(results.T.copy())

    def _do_st(self, options, operands, chosen):
        parts = self.threads, self._address(operands[0]), self._joined(operands[1], options[-1])
        self._space(options).write(*(x[chosen] for x in parts))

    def _do_red(self, options, operands, chosen):
        assert {"global", "add", "f32"} <= {*options}
        for n, x in enumerate(_listed(operands[1])):
            addresses = self._address(operands[0]) + 4 * n
            self._memory.add(addresses[chosen], self._read(x, "f32")[chosen])

    def _do_ldmatrix(self, options, operands, _):
        """Each 8 threads give the rows of one matrix."""
        count = len(operands[0])
        gives = self.threads % 32 < 8 * count
        rows = self._shared.read(self.threads[gives], self._address(operands[1])[gives], 16)
        matrices = rows.view(np.uint16).reshape(-1, count, 8, 8).swapaxes(0, 1)
        matrices = matrices.mT if "trans" in options else matrices
        return list(np.ascontiguousarray(matrices).view(np.uint32).reshape(count, -1))

    def _do_cp(self, options, operands, chosen):
        if "commit_group" in options:
            return self._shared.commit(self.threads[chosen])
        if "wait_group" in options:
            return self._shared.wait(self.threads[chosen], int(operands[0]))
        (to, source), size = map(self._address, operands[:2]), int(operands[2])
        values, reads = np.zeros(len(to), f"V{size}"), np.zeros(len(to), bool)
        reads[chosen] = True
        if operands[3:]:
            assert _type_of(operands[3]) is TYPES["pred"], "a size of the source"
            reads &= ~self._read(operands[3], "pred")
        values[reads] = self._memory.read(self.threads[reads], source[reads], size)
        return self._shared.start_copy(self.threads[chosen], to[chosen], values[chosen])

    def _do_bar(self, options, *_):
        assert "warp" in options

    def _do_elect(self, *_):
        return [np.zeros(len(self.threads), np.uint32), self.threads % 32 == 0]

    def _do_fence(self, *_):
        pass


def _listed(x):
    return x if isinstance(x, list) else [x]
