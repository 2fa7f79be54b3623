"""Kernel calls, recorded once and replayed without Python.

A step makes some 250 calls, and going through the interpreter for each would cost a good part of
a decode step. A program holds each call's native entry point and arguments as plain words. The
number of rows is read at replay, so one recording serves every batch.
"""

import functools
import hashlib
import mmap
import struct
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from types import FunctionType
from typing import Any, NamedTuple, TypeAlias

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils

from tasuki.kernels.cpu.native import I64, OPTIONS, WORD, Array, compiled, emitted, intrinsic

# The words of a call. Its arguments follow them.
ENTRY, NEXT_CALL, ROW_COUNT, FIXED_NS, ROW_NS, ARGUMENTS = range(6)
MAP_NORESERVE = 0x4000  # which Python names only from 3.13


class Part(NamedTuple):
    """The share of a call that a kernel is to do, and the thread that it is on."""

    number: int
    of: int
    thread: int
    threads: int  # each of which will probably do an equal run of the parts


PART_WORDS = [types.int64] * len(Part._fields)


@compiled
def share(part: Part, items: int) -> range:
    return range(items * part.number // part.of, items * (part.number + 1) // part.of)


def zeros(*shape: int, dtype: Any = np.float32) -> Array:
    """Aligned to a cache line, and costing no memory until it is used."""
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    memory = mmap.mmap(-1, size, mmap.MAP_PRIVATE | MAP_NORESERVE)
    return np.frombuffer(memory, dtype).reshape(shape)


@dataclass(frozen=True, eq=False)
class Live:
    """An array of which kernels see only the first `count[0]` rows."""

    array: Array
    count: Array
    part_of: "Live | None" = None  # whose buffer must not be reused while this is

    @property
    def width(self) -> int:
        return int(self.array.shape[1])

    def fill(self, rows: Array) -> None:
        self.count[0] = len(rows)
        self.array[tuple(map(slice, rows.shape))] = rows


def live(*shape: int, dtype: Any) -> Live:
    return Live(zeros(*shape, dtype=dtype), np.zeros(1, np.int64))


Argument: TypeAlias = Live | Array | int | float


class Program:
    def __init__(self) -> None:
        self._calls: list[Array] = []
        self._referenced: list[Array] = []  # the calls hold only addresses

    @property
    def address(self) -> int:
        return self._calls[0].ctypes.data if self._calls else 0

    def add(
        self, kernel: Callable[..., None], *arguments: Argument, row_ns: float, fixed_ns: float = 0
    ) -> None:
        """Append `kernel(part, *arguments)`, which is skipped if its first argument has no rows.

        The times are rough, for one core. They only decide how finely the call is divided.
        """
        first = arguments[0]
        assert isinstance(first, Live)
        entry = _entry_point(kernel, tuple(map(_type_of, arguments)))
        header = [entry.address, 0, first.count.ctypes.data, int(fixed_ns), int(row_ns) + 1]
        words = [word for argument in arguments for word in self._encode(argument)]
        call = np.array(header + words, np.int64)
        if self._calls:
            self._calls[-1][NEXT_CALL] = call.ctypes.data
        self._calls.append(call)

    def _encode(self, argument: Argument) -> list[int]:
        if isinstance(argument, float):
            return list(struct.unpack("q", struct.pack("d", argument)))
        if isinstance(argument, int):
            return [argument]
        if not isinstance(argument, Live):
            argument = Live(argument, np.array([len(argument)], np.int64))
        array, count = argument.array, argument.count
        self._referenced += array, count
        return [array.ctypes.data, count.ctypes.data, *array.shape[1:], *array.strides]


@emitted(types.void, WORD, *PART_WORDS)
def run_part(builder: Any, call: Any, *part: Any) -> None:
    signature = ir.FunctionType(ir.VoidType(), [call.type, *(I64 for _ in part)])
    entry = builder.inttoptr(builder.load(builder.gep(call, [I64(ENTRY)])), signature.as_pointer())
    builder.call(entry, [builder.gep(call, [I64(ARGUMENTS)]), *part])


def cacheable(function: Any, variant: str = "", **names: Any) -> Any:
    """A copy of `function` that sees `names` as globals, under a name that is safe to cache by.

    numba checks only the file that a function is in, and not those of the functions it calls.
    """
    copy = FunctionType(function.__code__, function.__globals__ | names)
    digest = hashlib.sha256(source_digest("kernels") + variant.encode()).hexdigest()
    copy.__qualname__ = f"{function.__name__}_{digest[:16]}"
    return copy


@functools.cache
def source_digest(package: str) -> bytes:
    files = sorted((Path(__file__).parents[2] / package).rglob("*.py"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).digest()


def _type_of(argument: Argument) -> Any:
    if isinstance(argument, int | float):
        return types.int64 if isinstance(argument, int) else types.float64
    array = argument.array if isinstance(argument, Live) else argument
    return types.Array(numba.from_dtype(array.dtype), array.ndim, "A")


# Each entry point is a copy of `_enter` with its own values for these two.
_kernel: Any = None
_decode: Any = None


def _enter(words: Any, number: int, of: int, thread: int, threads: int) -> None:
    _kernel(Part(number, of, thread, threads), *_decode(words))


@functools.cache
def _entry_point(kernel: Any, parameters: tuple[Any, ...]) -> Any:
    variant = f"{kernel.__module__}.{kernel.__name__}{parameters}"
    enter = cacheable(_enter, variant, _kernel=kernel, _decode=_decoder(parameters))
    signature = types.void(WORD, *PART_WORDS)
    return numba.cfunc(signature, cache=True, **OPTIONS)(enter)


def _decoder(parameters: tuple[Any, ...]) -> Any:
    """The inverse of `Program._encode`, for compiled code."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        cursor = cgutils.alloca_once_value(builder, values[0])

        def take() -> Any:
            word = builder.load(cursor)
            builder.store(builder.gep(word, [I64(1)]), cursor)
            return builder.load(word)

        def decode(kind: Any) -> Any:
            if not isinstance(kind, types.Array):
                return builder.bitcast(take(), context.get_value_type(kind))
            array = context.make_array(kind)(context, builder)
            data = builder.inttoptr(take(), array.data.type)
            rows = builder.load(builder.inttoptr(take(), I64.as_pointer()))
            shape = [rows, *(take() for _ in range(kind.ndim - 1))]
            strides = [take() for _ in range(kind.ndim)]
            itemsize = context.get_abi_sizeof(context.get_data_type(kind.dtype))
            context.populate_array(
                array, data=data, shape=shape, strides=strides, itemsize=itemsize, meminfo=None
            )
            return array._getvalue()

        return context.make_tuple(builder, signature.return_type, list(map(decode, parameters)))

    return intrinsic(lambda _, words: (types.Tuple(parameters)(words), generate))
