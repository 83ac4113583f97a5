"""Compiles the fuser's CUDA source for the CPU, with the machine's C++ compiler, and runs it thread by thread.

The threads run from the last to the first, so a kernel in which one thread relies on another shows.
"""

import ctypes
import functools
import hashlib
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

from graphcap._cuda.generated import GeneratedKernels

_COMPILER = shutil.which("c++") or "c++"
"""A search of the path by ``subprocess`` would reset Python's record of the warnings that it has shown."""
_UNARY = """exp exp2 expm1 log log2 log10 log1p sqrt sin cos tan asin acos atan sinh cosh tanh erf erfc floor ceil trunc
    rint fabs""".split()
_FUNCTIONS = [*_UNARY, "atan2", "pow", "fmod", "fmax", "fmin", "fma"]
_PRELUDE = """
#define __global__
#define __device__
#define __launch_bounds__(n)
#define __assertfail(...) (failed = 1)
static struct { unsigned x; } blockIdx, threadIdx;
static int failed;
template <class T> static T min(T a, T b) { return a < b ? a : b; }
template <class T> static T max(T a, T b) { return a > b ? a : b; }
#define __uint_as_float(x) __builtin_bit_cast(float, (unsigned)(x))
#define __float_as_uint(x) __builtin_bit_cast(unsigned, x)
#define from_float16(x) (float)__builtin_bit_cast(_Float16, x)
#define to_float16(x) __builtin_bit_cast(unsigned short, (_Float16)(x))
#define rsqrtf(x) (1 / sqrtf(x))
#define rsqrt(x) (1 / sqrt(x))
"""
_PRELUDE += "".join(f"#define {name}{end} __builtin_{name}{end}\n" for name in _FUNCTIONS for end in ("", "f"))
_PRELUDE += "".join(
    f"#define __{width}{name}_rn(a, b) ((a) {sign} (b))\n"
    for name, sign in zip(("add", "sub", "mul", "div"), "+-*/", strict=True)
    for width in "fd"
)
_SIZES = {"float32": 4, "float64": 8, "int64": 8, "int32": 4, "int16": 2, "int8": 1, "uint8": 1, "bool": 1}


@functools.cache
def _folder():
    return tempfile.TemporaryDirectory()


def compile_for_cpu(source):
    """Return what stands for a binary: the path of a library, and the size of each parameter."""
    types = [item.rpartition(" ")[0] for item in re.search(r"fused\((.*)\) \{", source)[1].split(", ")]
    counts = dict(re.findall(r"struct (\w+)_numbers \{ .* at\[(\d+)\]", source))
    dtypes = (re.search(r"(\w+)_numbers", kind) for kind in types)
    sizes = [_SIZES[dtype[1]] * int(counts[dtype[1]]) if dtype else 8 for dtype in dtypes]
    loads = "".join(
        f"{kind.removeprefix('const ')} a{at}; __builtin_memcpy((void*)&a{at}, data + {sum(sizes[:at])}, {sizes[at]});"
        for at, kind in enumerate(types)
    )
    launch = f"""extern "C" int launch(const char* data, unsigned blocks, unsigned threads) {{
        {loads} failed = 0;
        for (blockIdx.x = blocks; blockIdx.x--;) for (threadIdx.x = threads; threadIdx.x--;)
            fused({", ".join(f"a{at}" for at in range(len(types)))});
        return failed;
    }}"""
    path = Path(_folder().name, hashlib.sha256(source.encode()).hexdigest() + ".so")
    options = "-x c++ - -pipe -shared -fPIC -w -ffp-contract=off -nostartfiles -lm".split()
    subprocess.run([_COMPILER, *options, "-o", path], input=(_PRELUDE + source + launch).encode(), check=True)
    return " ".join(map(str, (*sizes, path))).encode()


class CpuFunction:
    """Stands for a loaded kernel."""

    def __init__(self, binary):
        sizes, _, path = binary.decode().partition("/")
        self.types = [ctypes.c_char * int(size) for size in sizes.split()]
        self._launch = ctypes.CDLL(f"/{path}").launch

    def launch(self, data, blocks, threads):
        if self._launch(data, blocks, threads):
            raise RuntimeError("device-side assert triggered")


@functools.cache
def kernels_on(driver):
    return GeneratedKernels(driver, compile_for_cpu)
