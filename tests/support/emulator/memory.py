"""Global and shared memory, with the checks on each access. What nobody wrote is NaN."""

import numpy as np

POISON = 0xFF
_NOBODY, _SEVERAL = -1, -2


class Fault(AssertionError):
    pass


def _items(memory, addresses, size):
    """The memory as rows of `size` bytes, and the row at each address."""
    if (addresses % size).any():
        raise Fault(f"an address is not a multiple of {size}")
    return memory.view(f"V{size}"), addresses // size


class GlobalMemory:
    def __init__(self, inputs, outputs, aliases):
        """The `outputs` are only shapes. `aliases` are pairs of an input and an output."""
        sizes = np.array([x.size * x.dtype.itemsize for x in (*inputs, *outputs)])
        rooms = -(-sizes // 256) * 256 + 4096
        self._starts = 4096 + np.cumsum(rooms) - rooms
        self._ends, self._inputs, self._outputs = self._starts + sizes, len(inputs), outputs
        self._bytes = np.full(self._starts[-1] + rooms[-1], POISON, np.uint8)
        self.pointers = self._starts.copy()
        for source, output in aliases:
            self.pointers[source] = self._starts[len(inputs) + output]
        for start, x in zip(self.pointers, map(np.ascontiguousarray, inputs), strict=False):
            self._bytes[start : start + x.nbytes] = x.ravel().view(np.uint8)

    def outputs(self):
        places = (x[self._inputs :] for x in (self._starts, self._ends))
        return [
            self._bytes[start:end].view(x.dtype).reshape(x.shape)
            for start, end, x in zip(*places, self._outputs, strict=True)
        ]

    def read(self, threads, addresses, size):
        items, index = self._checked(addresses, size, first_array=0)
        return items[index]

    def write(self, threads, addresses, values):
        items, index = self._checked(addresses, values.itemsize, self._inputs)
        items[index] = values

    def add(self, addresses, values):
        _, index = self._checked(addresses, 4, self._inputs)
        np.add.at(self._bytes.view(np.float32), index, values)

    def _checked(self, addresses, size, first_array):
        array = np.searchsorted(self._starts, addresses, "right") - 1
        if ((array < 0) | (addresses + size > self._ends[array])).any():
            raise Fault("an address in global memory is out of bounds")
        if (array < first_array).any():
            raise Fault("an input is written to")
        return _items(self._bytes, addresses, size)


class SharedMemory:
    """That of several blocks. It notes which warp has used each word since the last barrier."""

    def __init__(self, blocks, threads, size):
        self._threads, self._size, self._room = threads, size, -(-size // 16) * 16
        self._bytes = np.full(blocks * self._room, POISON, np.uint8)
        self._readers, self._writers = np.full((2, blocks, self._room // 4), _NOBODY, np.int8)
        self._groups, self._in_flight = np.zeros(blocks * threads, int), []

    def read(self, threads, addresses, size):
        items, index = self._used(threads, addresses, size, is_write=False)
        return items[index]

    def write(self, threads, addresses, values):
        """A warpgroup stores a scalar from all its threads at once, which counts as one write."""
        is_new = np.ones(len(threads), bool)
        is_new[1:] = (np.diff(addresses) != 0) | (np.diff(threads // 128) != 0)
        is_new[1:] |= values[1:] != values[:-1]
        threads, addresses, values = threads[is_new], addresses[is_new], values[is_new]
        items, index = self._used(threads, addresses, values.itemsize, is_write=True)
        items[index] = values

    def barrier(self, blocks):
        self._readers[blocks] = self._writers[blocks] = _NOBODY

    def start_copy(self, threads, addresses, values):
        """It spoils its destination at once, and lands as late as it may."""
        self.write(threads, addresses, np.full(values.nbytes, POISON, np.uint8).view(values.dtype))
        self._in_flight.append((threads, addresses, values, self._groups[threads]))

    def commit(self, threads):
        self._groups[threads] += 1

    def wait(self, threads, pending):
        landed, flying = np.zeros_like(self._groups), []
        landed[threads] = self._groups[threads] - pending
        for *copy, groups in self._in_flight:
            if (lands := groups < landed[copy[0]]).any():
                self.write(*(x[lands] for x in copy))
            if not lands.all():
                flying.append([x[~lands] for x in (*copy, groups)])
        self._in_flight = flying

    def close(self):
        if self._in_flight:
            raise Fault("a block ends while its copies are under way")

    def _used(self, threads, addresses, size, is_write):
        if ((addresses < 0) | (addresses + size > self._size)).any():
            raise Fault("an address in shared memory is out of bounds")
        block, thread = np.divmod(threads, self._threads)
        addresses, warp = block * self._room + addresses, (thread // 32).astype(np.int8)[:, None]
        words = addresses[:, None] // 4 + np.arange(-(-size // 4))
        own, other = (x.ravel() for x in (self._readers, self._writers)[:: -1 if is_write else 1])
        before = own[words]
        own[words] = np.where((before == _NOBODY) | (before == warp), warp, _SEVERAL)
        own[words[own[words] != warp]] = _SEVERAL
        rivals = other[words], *[own[words]] * is_write
        if any(((x != _NOBODY) & (x != warp)).any() for x in rivals):
            raise Fault("two warps race in shared memory")
        return _items(self._bytes, addresses, size)
