"""What numba lacks: pointers, atomics and an exponential that vectorizes.

Everything is generic LLVM IR, so none of it is tied to one processor.
"""

import math
from collections.abc import Callable
from typing import Any, TypeAlias, TypeVar, cast

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic as numba_intrinsic
from numpy.polynomial import Chebyshev, Polynomial
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]
Pointer: TypeAlias = Any  # indexed like a row, with no length and no checks
Float: TypeAlias = Any  # a float32, which arithmetic with a Python float would widen
Function = TypeVar("Function", bound=Callable[..., Any])

I8, I16, I32, I64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))
F16, F32 = ir.HalfType(), ir.FloatType()
LOG2_E = math.log2(math.e)

# Sums may be reordered, so that loops vectorize. Infinities and NaNs keep their meaning.
OPTIONS: dict[str, Any] = {
    "fastmath": {"reassoc", "contract", "nsz", "arcp"},
    "error_model": "numpy",
    "_nrt": False,  # nothing allocates, so nothing needs reference counts
}

intrinsic = cast(Callable[[Callable[..., Any]], Callable[..., Any]], numba_intrinsic)


def compiled(function: Function) -> Function:
    """Make a function callable from compiled code, and only from there."""
    jit = numba.njit(no_cpython_wrapper=True, no_cfunc_wrapper=True, **OPTIONS)
    return cast(Function, jit(function))


def inlined(function: Function) -> Function:
    """Like `compiled`, with a copy at each call, in which constant arguments are known."""
    return cast(Function, numba.njit(inline="always", **OPTIONS)(function))


def emitted(result: Any, *parameters: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Turn `emit(builder, *values)`, which writes IR, into a function for compiled code."""

    def decorate(emit: Callable[..., Any]) -> Callable[..., Any]:
        def declare(_: Any, *given: Any) -> Any:
            def generate(context: Any, builder: Any, _: Any, packed: Any) -> Any:
                values = cgutils.unpack_tuple(builder, packed[0])
                casts = zip(values, given, parameters, strict=True)
                return emit(builder, *(context.cast(builder, *each) for each in casts))

            return result(types.StarArgTuple.from_types(given)), generate

        return intrinsic(declare)

    return decorate


def call(builder: Any, name: str, result: Any, *values: Any, **options: Any) -> Any:
    """Call an LLVM intrinsic, or a function of the C library."""
    signature = ir.FunctionType(result, [value.type for value in values])
    function = cgutils.get_or_insert_function(builder.module, signature, name)
    return builder.call(function, values, **options)


@intrinsic
def at(_: Any, array: Any, *indices: Any) -> Any:
    """A pointer to an element. Missing indices are 0."""

    def generate(context: Any, builder: Any, _: Any, values: Any) -> Any:
        fields = context.make_array(array)(context, builder, values[0])
        strides = cgutils.unpack_tuple(builder, fields.strides)
        pointer = builder.bitcast(fields.data, I8.as_pointer())
        for axis, index in enumerate(cgutils.unpack_tuple(builder, values[1])):
            wide = context.cast(builder, index, indices[axis], types.int64)
            pointer = builder.gep(pointer, [builder.mul(wide, strides[axis])])
        return builder.bitcast(pointer, fields.data.type)

    return types.CPointer(array.dtype)(array, types.StarArgTuple.from_types(indices)), generate


@intrinsic
def advance(_: Any, pointer: Any, elements: Any) -> Any:
    def generate(_context: Any, builder: Any, _: Any, values: Any) -> Any:
        return builder.gep(values[0], [values[1]])

    return pointer(pointer, types.int64), generate


def emit_splat(builder: Any, scalar: Any, vector: Any) -> Any:
    first = builder.insert_element(vector(ir.Undefined), scalar, I32(0))
    return builder.shuffle_vector(first, first, ir.VectorType(I32, vector.count)(None))


def emit_prefetch(builder: Any, pointer: Any) -> None:
    read, keep, data = I32(0), I32(3), I32(1)
    address = builder.bitcast(pointer, I8.as_pointer())
    call(builder, "llvm.prefetch.p0", ir.VoidType(), address, read, keep, data)


@intrinsic
def prefetch(_: Any, pointer: Any) -> Any:
    def generate(_context: Any, builder: Any, _: Any, values: Any) -> None:
        emit_prefetch(builder, values[0])

    return types.void(pointer), generate


@emitted(types.float32, types.float32, types.float32)
def larger(builder: Any, a: Any, b: Any) -> Any:
    """`max`, in the form that a loop can reduce with vectors. NaN gives either operand."""
    return call(builder, "llvm.maxnum.f32", F32, a, b, fastmath=("nnan", "nsz"))


def _at_least(builder: Any, x: Any, low: float) -> Any:
    """NaN stays NaN."""
    return builder.select(builder.fcmp_ordered(">", F32(low), x), F32(low), x)


def _power_of_two(builder: Any, x: Any, degree: int) -> Any:
    """For an `x` whose result is a normal float, or NaN."""
    whole = call(builder, "llvm.rint.f32", F32, x)
    fraction = builder.fsub(x, whole)
    # Of (2 ** f - 1) / f, so that whole powers are exact.
    fit = Chebyshev.interpolate(lambda f: np.expm1(f * math.log(2)) / f, degree - 1, [-0.5, 0.5])
    *terms, series = (F32(float(term)) for term in (1, *fit.convert(kind=Polynomial).coef))
    for term in reversed(terms):
        series = call(builder, "llvm.fmuladd.f32", F32, series, fraction, term)
    exponent = builder.add(builder.fptosi(whole, I32), I32(127))
    return builder.fmul(series, builder.bitcast(builder.shl(exponent, I32(23)), F32))


@emitted(types.float32, types.float32)
def exp2(builder: Any, x: Any) -> Any:
    """2 ** x to within two units in the last place; exactly 0 where denormals would be near."""
    bounded = builder.select(
        builder.fcmp_ordered("<", F32(126), x), F32(126), _at_least(builder, x, -101)
    )
    vanishes = builder.fcmp_ordered("<", x, F32(-100))
    return builder.select(vanishes, F32(0), _power_of_two(builder, bounded, 6))


@emitted(types.float32, types.float32)
def rough_exp2(builder: Any, x: Any) -> Any:
    """To 17 bits, for an `x` of at most 0. It is never less than 2 ** -60."""
    return _power_of_two(builder, _at_least(builder, x, -60), 4)


@emitted(types.int16, types.float32)
def to_short(builder: Any, x: Any) -> Any:
    """The nearest, which must be in range. NaN gives any."""
    whole = builder.fptosi(call(builder, "llvm.rint.f32", F32, x), I32)
    return builder.trunc(whole, I16)


def _reinterpreted(element: Callable[[int], Any]) -> Callable[..., Any]:
    """A cast to a pointer of the type that `element` gives for the bits of the old one's."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.bitcast(values[0], context.get_value_type(signature.return_type))

    return intrinsic(lambda _, to: (types.CPointer(element(to.dtype.bitwidth))(to), generate))


bytes_at = _reinterpreted(lambda _: types.int8)
floats_at = _reinterpreted(lambda _: types.float32)
halves_at = _reinterpreted(lambda bits: types.Integer.from_bitwidth(bits // 2))


def emit_scale(builder: Any, words: Any, like: Any) -> Any:
    """The float32s that words of 32 or 16 bits stand for. `like` is as many 32-bit integers."""
    if words.type != like:
        words = builder.shl(builder.zext(words, like), like(16))
    return builder.bitcast(words, F32 if like == I32 else ir.VectorType(F32, like.count))


@intrinsic
def load_scale(_: Any, word: Any) -> Any:
    def generate(_context: Any, builder: Any, _: Any, values: Any) -> Any:
        return emit_scale(builder, builder.load(values[0]), I32)

    return types.float32(word), generate


@intrinsic
def store_scale(_: Any, word: Any, scale: Any) -> Any:
    """A bfloat16 is rounded up, so that what is divided by it stays in range."""

    def generate(_context: Any, builder: Any, _: Any, values: Any) -> None:
        bits = builder.bitcast(values[1], I32)
        if word.dtype.bitwidth == 16:
            bits = builder.trunc(builder.lshr(builder.add(bits, I32(0xFFFF)), I32(16)), I16)
        builder.store(bits, values[0])

    return types.void(word, types.float32), generate


@intrinsic
def widened(_: Any, number: Any) -> Any:
    """Of a float32, or of a float16's bits."""

    def generate(_context: Any, builder: Any, _: Any, values: Any) -> Any:
        return builder.fpext(builder.bitcast(values[0], F16 if number.bitwidth == 16 else F32), F32)

    return types.float32(number), generate


@emitted(types.float32, types.int32)
def from_bits(builder: Any, bits: Any) -> Any:
    return builder.bitcast(bits, F32)


WORD = types.CPointer(types.int64)


@emitted(WORD, types.int64)
def words_at(builder: Any, address: Any) -> Any:
    return builder.inttoptr(address, I64.as_pointer())


@emitted(types.int64, WORD)
def atomic_load(builder: Any, word: Any) -> Any:
    return builder.load_atomic(word, "acquire", 8)


@emitted(types.void, WORD, types.int64)
def atomic_store(builder: Any, word: Any, value: Any) -> None:
    builder.store_atomic(value, word, "release", 8)


@emitted(types.int64, WORD, types.int64)
def atomic_add(builder: Any, word: Any, amount: Any) -> Any:
    """Returns the value from before."""
    return builder.atomic_rmw("add", word, amount, "acq_rel")


@emitted(types.boolean, WORD, types.int64, types.int64)
def compare_and_swap(builder: Any, word: Any, expected: Any, value: Any) -> Any:
    return builder.extract_value(builder.cmpxchg(word, expected, value, "acq_rel", "acquire"), 1)


@emitted(types.int32)
def yield_core(builder: Any) -> Any:
    return call(builder, "sched_yield", I32)


@emitted(types.int64, types.int32)
def read_byte(builder: Any, descriptor: Any) -> Any:
    """Blocks. Returns 0 once the other end has closed."""
    return call(builder, "read", I64, descriptor, cgutils.alloca_once(builder, I8), I64(1))


@emitted(types.int64, types.int32)
def write_byte(builder: Any, descriptor: Any) -> Any:
    return call(
        builder, "write", I64, descriptor, cgutils.alloca_once_value(builder, I8(0)), I64(1)
    )
