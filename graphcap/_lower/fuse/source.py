"""Writes a kernel as CUDA C++. Addresses and the user's numbers are arguments, so equal kernels share a binary."""

import math
import struct
from collections.abc import Sequence
from typing import NamedTuple

from graphcap._ir.footprints import Footprint
from graphcap._ir.heard import Buffer
from graphcap._lower.fuse.expressions import FLOATS, HALVES
from graphcap._lower.fuse.kernels import LARGE, Crew
from graphcap._lower.fuse.scalars import Index, Scalar, Scalars
from graphcap._lower.fuse.tasks import PACKING, footprint_of

THREADS = 128
_TURNS = 4
"""A thread of a large kernel takes so many elements, which keeps more loads in flight."""

_TYPES = {
    "bool": "bool",
    "uint8": "unsigned char",
    "int8": "signed char",
    "int16": "short",
    "int32": "int",
    "int64": "long long",
    "float16": "unsigned short",
    "bfloat16": "unsigned short",
    "float32": "float",
    "float64": "double",
}
"""A half is held as its bits, and is converted for each computation."""

STEPS = {
    "and": "{} & {}",
    "or": "{} | {}",
    "xor": "{} ^ {}",
    "not": "~{}",
    "lt": "{} < {}",
    "le": "{} <= {}",
    "eq": "{} == {}",
    "rest": "{} % {}",
    "where": "{} ? {} : {}",
}
"""Any other step is arithmetic, or a function of CUDA's library."""
_ARITHMETIC = {"add": "+", "sub": "-", "mul": "*", "div": "/"}

_HALVES = """\
#ifdef __CUDA_ARCH__
#define CONVERT(op, T, to, from, x) T y; asm(op " %0, %1;" : "=" to(y) : from(x)); return y;
static __device__ float from_float16(unsigned short x) { CONVERT("cvt.f32.f16", float, "f", "h", x) }
static __device__ unsigned short to_float16(float x) { CONVERT("cvt.rn.f16.f32", unsigned short, "h", "f", x) }
#endif
static __device__ float from_bfloat16(unsigned short x) { return __uint_as_float((unsigned)x << 16); }
static __device__ unsigned short to_bfloat16(float x) {
#if __CUDA_ARCH__ >= 800
  CONVERT("cvt.rn.bf16.f32", unsigned short, "h", "f", x)
#else
  const unsigned bits = __float_as_uint(x);
  return x != x ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
#endif
}
"""
_FAILURE = '__assertfail("index out of bounds", "a kernel that graphcap has fused", 0, "fused", 1)'


class Kernel(NamedTuple):
    source: str
    """This defines one kernel, which is called ``fused``."""
    blocks: int
    pointers: Sequence[int]
    numbers: Sequence[bytes]
    footprint: Footprint
    names: Sequence[str]
    """It stores the results of these ops."""

    @property
    def arguments(self) -> list[bytes]:
        return [*(struct.pack("Q", pointer) for pointer in self.pointers), *self.numbers]


def write(crews: Sequence[Crew], scalars: Scalars) -> Kernel:
    writer, blocks, body = _Writer(scalars, crews), 0, []
    for crew in crews:
        turns = _TURNS if crew.threads >= LARGE else 1
        first, blocks = blocks, blocks + math.ceil(crew.threads / (THREADS * turns))
        body += [
            f"  if (blockIdx.x < {blocks}) {{",
            "    #pragma unroll",
            f"    for (int turn = 0; turn < {turns}; ++turn) {{",
            f"      const int thread = ((blockIdx.x - {first}) * {turns} + turn) * {THREADS} + threadIdx.x;",
            *([f"      if (thread >= {crew.threads}) return;"] if crew.threads % (THREADS * turns) else []),
            *(f"      {line}" for line in writer.lines_of(crew)),
            "    }",
            "    return;",
            "  }",
        ]
    parameters = [f"char* __restrict__ {name}" for name in writer.pointers.values()]
    pointers, numbers = [buffer.start for buffer in writer.pointers], list(map(b"".join, writer.numbers.values()))
    head = [_HALVES] if any(scalars.nodes[node].dtype in HALVES for crew in crews for node in crew.nodes) else []
    for dtype, values in writer.numbers.items():
        head.append(f"struct {dtype}_numbers {{ {_TYPES[dtype]} at[{len(values)}]; }};")
        parameters.append(f"const {dtype}_numbers {dtype}s")
    head.append(f'extern "C" __global__ void __launch_bounds__({THREADS}) fused({", ".join(parameters)}) {{')
    tasks = [task for crew in crews for task in crew.tasks]
    names = [heard.name for task in tasks if (heard := task.definition.work.heard)]
    return Kernel("\n".join([*head, *body, "}", ""]), blocks, pointers, numbers, footprint_of(tasks), names)


class _Writer:
    def __init__(self, scalars: Scalars, crews: Sequence[Crew]) -> None:
        self._scalars, self._names = scalars, dict[int, str]()
        self.pointers: dict[Buffer, str] = {}
        self.numbers: dict[str, list[bytes]] = {}
        """Each dtype's numbers are sorted, which puts those that a launch patches side by side."""
        nodes = (scalars.nodes[node] for node in set[int]().union(*(crew.nodes for crew in crews)))
        numbers = [(n.dtype, struct.unpack(PACKING[n.dtype], n.data), n.data) for n in nodes if n.kind == "number"]
        for dtype, _, data in sorted(numbers):
            self.numbers.setdefault(dtype, []).append(data)

    def lines_of(self, crew: Crew) -> list[str]:
        """Each load comes just before the first task that needs it, and so after the stores that it must see."""
        self._names, lines = {}, []
        for task in crew.tasks:
            for number in sorted(task.nodes - self._names.keys()):
                node, self._names[number] = self._scalars.nodes[number], (name := f"v{len(self._names)}")
                text = self._text_of(node)
                lines.append(
                    text if node.kind in ("store", "check") else f"const {_TYPES[node.dtype]} {name} = {text};"
                )
        return lines

    def _index(self, index: Index) -> str:
        terms = [self._names[node] + (f" * {factor}" if factor > 1 else "") for node, factor in index.terms]
        return " + ".join([*terms, str(index.constant)] if index.constant or not terms else terms)

    def _element(self, node: Scalar) -> str:
        index, buffer, *_ = node.data
        pointer = self.pointers.setdefault(buffer, f"p{len(self.pointers)}")
        return f"(({_TYPES['uint8' if node.dtype == 'bool' else node.dtype]}*){pointer})[{self._index(index)}]"

    def _text_of(self, node: Scalar) -> str:
        kind, dtype, data, given = node.kind, node.dtype, node.data, [self._names[at] for at in node.operands]
        match kind:
            case "thread":
                return "thread"
            case "load":
                return self._element(node)
            case "store":
                return f"{self._element(node)} = {given[0]};"
            case "check":
                return f"if (!{given[0]}) {_FAILURE};"
            case "number":
                return f"{dtype}s.at[{self.numbers[dtype].index(data)}]"
            case "literal":
                return _literal(data, dtype)
            case "position":
                return self._index(data[0])
            case "quotient" | "remainder":
                return f"(unsigned)({self._index(data[0])}) {'/' if kind == 'quotient' else '%'} {data[1]}u"
            case "before":
                return f"{self._index(data[0])} < {data[1]}"
            case "nearest":
                return f"min(max({self._index(data[0])}, 0), {data[1]})"
            case "wrapped":
                return f"min((unsigned)({given[0]} < 0 ? {given[0]} + {data} : {given[0]}), {data - 1}u)"
            case "cast":
                return _converted(given[0], self._scalars.nodes[node.operands[0]].dtype, dtype)
        return STEPS[kind].format(*given) if kind in STEPS else _computed(kind, dtype, given)


def _literal(value: float, dtype: str) -> str:
    if dtype not in FLOATS or dtype in HALVES:
        return str(int(value))
    if math.isinf(value):
        return f"{'-' * (value < 0)}__uint_as_float(0x7f800000)"
    return repr(float(value))


def _converted(value: str, old: str, new: str) -> str:
    return (
        f"from_{old}({value})"
        if old in HALVES
        else f"to_{new}({value})"
        if new in HALVES
        else f"({_TYPES[new]}){value}"
    )


def _computed(kind: str, dtype: str, given: Sequence[str]) -> str:
    """The intrinsics for floats round once, and are never joined. Integers wrap, as only unsigned ones do in C++."""
    if dtype not in FLOATS:
        wrapping = [f"(unsigned {_TYPES['int64' if dtype == 'int64' else 'int32']}){value}" for value in given]
        return f"0 - {wrapping[0]}" if kind == "neg" else f" {_ARITHMETIC[kind]} ".join(wrapping)
    if kind == "neg":
        return f"-{given[0]}"
    is_single = dtype == "float32"
    name = f"__{'f' if is_single else 'd'}{kind}_rn" if kind in _ARITHMETIC else kind + "f" * is_single
    return f"{name}({', '.join(given)})"
