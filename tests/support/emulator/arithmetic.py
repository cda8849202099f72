"""The instructions that only read and write registers, each for many threads at once."""

import functools
import operator

import ml_dtypes
import numpy as np

TYPES = {
    "pred": np.dtype(bool),
    "bf16": np.dtype(ml_dtypes.bfloat16),
    **{f"f{n}": np.dtype(f"f{n // 8}") for n in (16, 32, 64)},
    **{f"s{n}": np.dtype(f"i{n // 8}") for n in (8, 16, 32, 64)},
    **{f"{kind}{n}": np.dtype(f"u{n // 8}") for kind in "ub" for n in (8, 16, 32, 64)},
}


def _divide(x, y):
    return x / y if x.dtype.kind == "f" else (x - np.fmod(x, y)) // y


_PLAIN = {
    **{name: getattr(operator, name) for name in ("add", "sub", "neg", "abs", "xor")},
    **{"and": operator.and_, "or": operator.or_, "not": operator.invert, "cvta": lambda x: x},
    **{"ex2": np.exp2, "lg2": np.log2, "rcp": np.reciprocal, "sqrt": np.sqrt},
    **{"div": _divide, "rem": np.fmod, "copysign": lambda sign, x: np.copysign(x, sign)},
    "tanh": lambda x: np.tanh(_leading(x, 12)),  # The hardware's has about 11 bits.
    "rsqrt": lambda x: 1 / np.sqrt(x),
}
_COMPARISONS = {name: getattr(operator, name) for name in ("eq", "lt", "le", "gt", "ge")}
_COMPARISONS["ne"] = lambda x, y: (x < y) | (x > y)


def compute(name, options, operands, read):
    """The result, given the operands after the first. `read(operand, type)` gives their values."""
    if name in _SPECIAL:
        return _SPECIAL[name](options, operands, read)
    function = _PLAIN.get(name)
    if name in ("min", "max"):
        function = getattr(np, f"{name}imum" if "NaN" in options else f"f{name}")
        function = functools.partial(lambda f, *x: functools.reduce(f, x), function)
    if function is None:
        raise NotImplementedError(name)
    result = function(*(read(x, options[-1]) for x in operands))
    return _flushed(result) if "ftz" in options else result


def _flushed(x):
    return np.where(abs(x) < np.finfo(np.float32).tiny, 0 * x, x)


def _leading(x, bits):
    fraction, exponent = np.frexp(x)
    return np.ldexp(np.rint(np.ldexp(fraction, bits)), exponent - bits)


def _multiply(options, operands, read):
    kind = options[-1]
    wide = f"{kind[0]}{2 * int(kind[1:])}" if {"wide", "hi"} & {*options} else kind
    x, y = (read(n, kind) for n in operands[:2])
    if wide[1:] == "128":
        return ((x.astype(object) * y.astype(object)) >> 64).astype(x.dtype)
    product = x.astype(TYPES[wide]) * y.astype(TYPES[wide])
    if "hi" in options:
        product, wide = (product >> int(kind[1:])).astype(x.dtype), kind
    return product + read(operands[2], wide) if operands[2:] else product


def _shift(shift, options, operands, read):
    x, distance = read(operands[0], options[-1]), read(operands[1], "u32")
    return shift(x, np.minimum(distance, 64).astype(x.dtype))  # NumPy shifts all bits out too.


def _funnel_shift(options, operands, read):
    low, high, distance = (read(x, "u32").astype(np.uint64) for x in operands)
    both, distance = high << 32 | low, distance & 31 if "wrap" in options else distance.clip(0, 32)
    return (both << distance >> 32 if "l" in options else both >> distance).astype(np.uint32)


def _extract(options, operands, read):
    x = read(operands[0], options[-1])
    first, count = (read(n, "u32").astype(x.dtype) for n in operands[1:])
    return x << (8 * x.itemsize - first - count) >> (8 * x.itemsize - count)


def _permute(options, operands, read):
    low, high, picks = (read(x, "u32").astype(np.uint64) for x in operands)
    result = np.zeros_like(low)
    for n in range(4):
        byte = (high << 32 | low) >> 8 * (picks >> 4 * n & 7) & 255
        result |= np.where(picks >> 4 * n & 8, 255 * (byte >> 7), byte) << 8 * n
    return result.astype(np.uint32)


def _look_up(options, operands, read):
    """The last operand is a truth table of the other three."""
    inputs, result = [read(x, "u32") for x in operands[:3]], 0
    for row in (n for n in range(8) if int(operands[3], 0) >> n & 1):
        x, y, z = (bits if row & 4 >> n else ~bits for n, bits in enumerate(inputs))
        result |= x & y & z
    return result


def _fma(options, operands, read):
    dtype = TYPES[kind := options[-1].removesuffix("x2")]
    x, y, z = (read(n, kind if kind == options[-1] else "b32") for n in operands)
    wide = [np.ascontiguousarray(n).view(dtype).astype(float) for n in (x, y, z)]
    result = (wide[0] * wide[1] + wide[2]).astype(dtype).view(x.dtype)
    return _flushed(result) if "ftz" in options else result


def _compare(options, operands, read):
    x, y = (read(n, options[-1]) for n in operands[:2])
    relation, is_unordered = options[0], (x != x) | (y != y)
    if relation in ("nan", "num"):
        result = is_unordered ^ (relation == "num")
    else:
        result = _COMPARISONS[relation[:2]](x, y) | (is_unordered & relation.endswith("u"))
    return _PLAIN[options[1]](result, read(operands[2], "pred")) if operands[2:] else result


def _select(options, operands, read):
    return np.where(read(operands[2], "pred"), *(read(x, options[-1]) for x in operands[:2]))


def _convert(options, operands, read):
    *modes, to, source = options
    x = np.stack([read(n, source) for n in reversed(operands)], axis=1)
    dtype = TYPES[to.removesuffix("x2")]
    roundings = {"rni": np.rint, "rzi": np.trunc, "rmi": np.floor, "rpi": np.ceil}
    for mode in modes:
        if mode in roundings:
            x = roundings[mode](x)
        elif mode == "satfinite":
            x = x.clip(*(x.dtype.type(n * ml_dtypes.finfo(dtype).max) for n in (-1, 1)))
        elif mode == "sat":
            x = np.nan_to_num(x).clip(0, 1)
        elif mode not in ("rn", "ftz"):
            raise NotImplementedError(mode)
    if source[0] == "f" and to[0] in "su":
        x = np.nan_to_num(x.astype(float)).clip(np.iinfo(dtype).min, np.iinfo(dtype).max)
    return x.astype(dtype).view(np.uint32 if to.endswith("x2") else dtype).ravel()


def _shuffle(options, operands, read):
    x, picks = (read(n, "u32") for n in operands[:2])
    assert operands[2] == "31"
    thread = np.arange(len(x))
    lane = thread % 32
    source = {"bfly": lane ^ picks, "idx": picks % 32, "down": lane + picks}[options[1]]
    return x[thread - lane + np.where(source < 32, source, lane)]


def _vote(options, operands, read):
    return getattr(np, options[1])(read(operands[0], "pred").reshape(-1, 32), axis=1).repeat(32)


def _mma(options, operands, read):
    """Of each 8 x 8 part, thread `4 * row + n` holds the columns `2 * n` and `2 * n + 1`."""
    assert options[2:6] == ["m16n8k16", "row", "col", "f32"]

    def parts(registers):
        words = np.stack([read(x, "b32") for x in registers]).view(TYPES[options[6]])
        return words.astype(np.float32).astype(float).reshape(len(registers), -1, 8, 8)

    a = parts(operands[0]).reshape(2, 2, -1, 8, 8).transpose(2, 1, 3, 0, 4).reshape(-1, 16, 16)
    b = parts(operands[1]).transpose(1, 0, 3, 2).reshape(-1, 16, 8)
    product = (a @ b).reshape(-1, 2, 32, 2).transpose(1, 3, 0, 2).reshape(4, -1)
    total = product + np.stack([read(x, "f32") for x in operands[2]])
    # Tensor cores round towards zero.
    return list((total.view(np.int64) & -(1 << 29)).view(float).astype(np.float32))


_SPECIAL = {
    "mul": _multiply,
    "mad": _multiply,
    "shl": functools.partial(_shift, np.left_shift),
    "shr": functools.partial(_shift, np.right_shift),
    "shf": _funnel_shift,
    "bfe": _extract,
    "prmt": _permute,
    "lop3": _look_up,
    "fma": _fma,
    "setp": _compare,
    "selp": _select,
    "cvt": _convert,
    "shfl": _shuffle,
    "vote": _vote,
    "mma": _mma,
}
