"""The disk cache of generated kernels. Whatever is wrong with it, the right binary comes out."""

import os
import threading

import pytest
from support import run_python

from graphcap._cuda import compiler
from graphcap.errors import CaptureError

SOURCE = 'extern "C" __global__ void fused(float* x) { *x = 1; }'


@pytest.fixture
def compiles(monkeypatch):
    """Lists what the compiler is given. A binary is its source and its architecture."""
    seen = []
    monkeypatch.setattr(compiler, "compiled", lambda *given: seen.append(given) or " ".join(given).encode())
    return seen


def test_a_binary_is_compiled_once_for_each_source_and_architecture(compiles, tmp_path):
    wanted = [("a", "sm_90"), ("b", "sm_90"), ("a", "sm_80")]
    assert [compiler.cached(*each, tmp_path / "new") for each in wanted * 2] == [b"a sm_90", b"b sm_90", b"a sm_80"] * 2
    assert compiles == wanted
    assert len(list((tmp_path / "new").iterdir())) == 3


@pytest.mark.parametrize("damage", [lambda data: b"", lambda data: data[:-1], lambda data: data[:-1] + b"!"])
def test_a_damaged_file_is_replaced(compiles, tmp_path, damage):
    compiler.cached("a", "sm_90", tmp_path)
    (path,) = tmp_path.iterdir()
    path.write_bytes(damage(path.read_bytes()))
    assert [compiler.cached("a", "sm_90", tmp_path) for _ in range(2)] == [b"a sm_90"] * 2
    assert len(compiles) == 2


def test_the_file_of_another_kernel_is_not_taken(compiles, tmp_path):
    compiler.cached("a", "sm_90", tmp_path), compiler.cached("b", "sm_90", tmp_path)
    first, second = tmp_path.iterdir()
    first.write_bytes(second.read_bytes())
    assert [compiler.cached(source, "sm_90", tmp_path) for source in "ab"] == [b"a sm_90", b"b sm_90"]


def test_a_cache_that_cannot_be_written_costs_only_time(compiles, tmp_path):
    (tmp_path / "file").touch()
    assert compiler.cached("a", "sm_90", tmp_path / "file" / "cache") == b"a sm_90"


def test_a_full_cache_loses_its_older_half(tmp_path, monkeypatch):
    monkeypatch.setattr(compiler, "_MOST_FILES", 4)
    for age in range(6):
        (path := tmp_path / f"{age}.cubin").touch()
        os.utime(path, (100 - age, 100 - age))
    compiler.trim(tmp_path)
    assert sorted(path.stem for path in tmp_path.iterdir()) == ["0", "1"]


def test_the_threads_end_with_their_work():
    futures = compiler.in_background(lambda source: threading.current_thread(), ["a", "bb"])
    for thread in [future.result() for future in futures.values()]:
        assert thread is not threading.current_thread()
        thread.join(30)
        assert not thread.is_alive()


def test_a_program_that_ends_does_not_wait_for_the_queue(tmp_path):
    program = """
        import threading
        from graphcap._cuda import compiler

        def slowly(source):
            threading.main_thread().join()
            print("compiled")

        compiler.in_background(slowly, map(str, range(100)))
    """
    assert run_python(tmp_path, program).count("compiled") <= compiler._MOST_THREADS


def test_nvrtc_gives_a_binary_or_its_log():
    if compiler.version() is None:
        pytest.skip("needs NVRTC")
    assert compiler.compiled(SOURCE, "sm_90").startswith(b"\x7fELF")
    with pytest.raises(CaptureError, match='"y" is undefined'):
        compiler.compiled(SOURCE.replace("*x =", "*y ="), "sm_90")
