"""Compiles generated kernels with NVRTC, in threads of their own, and keeps the binaries on disk by their content."""

import contextlib
import functools
import hashlib
import importlib
import os
import tempfile
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from pathlib import Path
from typing import Any

import warp as wp

from graphcap.errors import CaptureError

_DIGEST = 32
_MOST_THREADS = 8
_MOST_FILES = 8192
"""Beyond so many binaries on disk, the older half is removed."""


def _call(name: str, *args: object) -> Any:
    status, *outputs = getattr(importlib.import_module("cuda.bindings.nvrtc"), name)(*args)
    if status:
        raise CaptureError(f"{name} failed: {status.name}")
    return outputs[0] if len(outputs) == 1 else outputs


@functools.cache
def version() -> str | None:
    """Return NVRTC's version, or None if its library is not installed. Torch's builds for CUDA bring it along."""
    try:
        return ".".join(map(str, _call("nvrtcVersion")))
    except (ImportError, RuntimeError):
        return None


def compiled(source: str, architecture: str) -> bytes:
    """Return a binary for an architecture such as ``sm_90``, or PTX for one such as ``compute_90``."""
    program, options = _call("nvrtcCreateProgram", source.encode(), b"fused.cu", 0, [], []), [f"-arch={architecture}"]
    try:
        _call("nvrtcCompileProgram", program, len(options), [option.encode() for option in options])
        return _output(program, "CUBIN" if architecture.startswith("sm_") else "PTX")
    except CaptureError as error:
        log = _output(program, "ProgramLog").decode(errors="replace").rstrip("\0")
        raise CaptureError(f"{error}: {log}") from None
    finally:
        _call("nvrtcDestroyProgram", program)


def _output(program: object, kind: str) -> bytes:
    _call(f"nvrtcGet{kind}", program, data := bytearray(_call(f"nvrtcGet{kind}Size", program)))
    return bytes(data)


def cache_folder() -> Path:
    """Return where binaries are kept: among Warp's own, so that its settings and ``clear_kernel_cache`` apply."""
    return Path(wp.config.kernel_cache_dir, "wp_graphcap_fused")


def cached(source: str, architecture: str, folder: Path) -> bytes:
    """Do what ``compiled`` does. A file that is damaged, or that cannot be read or written, only costs the time."""
    name = hashlib.sha256(f"{version()} {architecture}\n{source}".encode()).digest()
    path = folder / f"{name.hex()}.cubin"
    with contextlib.suppress(OSError):
        data = path.read_bytes()
        if hashlib.sha256(name + data[_DIGEST:]).digest() == data[:_DIGEST]:
            return data[_DIGEST:]
    binary = compiled(source, architecture)
    with contextlib.suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder) as own:  # another process may be reading the path
            Path(own, path.name).write_bytes(hashlib.sha256(name + binary).digest() + binary)
            os.replace(Path(own, path.name), path)
    return binary


@functools.cache
def trim(folder: Path) -> None:
    """Keep the cache from growing without end. Each process does this once."""
    with contextlib.suppress(OSError):
        if len(files := list(folder.glob("*.cubin"))) > _MOST_FILES:
            for path in sorted(files, key=os.path.getmtime)[: -_MOST_FILES // 2]:
                path.unlink()


def in_background(compile_one: Callable[[str], bytes], sources: Iterable[str]) -> dict[str, Future[bytes]]:
    """Start on these sources, longest first. NVRTC runs without the GIL, and the threads end with the last one."""
    futures = {source: Future[bytes]() for source in sorted(sources, key=len, reverse=True)}
    queue = iter(list(futures.items()))

    def work() -> None:
        for source, future in queue:
            try:
                if not threading.main_thread().is_alive():  # an executor would hold up the exit for all that is left
                    raise CaptureError("the program is ending")
                future.set_result(compile_one(source))
            except Exception as error:  # noqa: BLE001
                future.set_exception(error)

    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for _ in range(max(min(cores // 2, _MOST_THREADS, len(futures)), 1)):
        threading.Thread(target=work, name="graphcap-compiler", daemon=False).start()
    return futures
