"""On the CPU a followed call holds work back, though any view may look at an array without passing a hook."""

import ctypes
import functools
import itertools
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import warp as wp
from support import bump, keep_python, repeat, zeros

import graphcap
from graphcap import captured, stats
from graphcap._trace import lookout


def in_a_worker(view):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(lambda: float(view[0])).result()


READS = {
    "item": lambda view: lambda: float(view[0]),
    "method": lambda view: view.sum,
    "function": lambda view: lambda: np.sum(view),
    "operator": lambda view: lambda: (view + 0.0)[0],
    "inside a list": lambda view: lambda views=[view]: np.concatenate(views)[0],
    "sum of a list": lambda view: lambda views=[view]: sum(views)[0],
    "unpacking": lambda view: lambda: [*view][-1],
    "formatting": lambda view: lambda views=[view]: float(f"{views}".split("[")[2].split("]")[0]),
    "an older iterator": lambda view: lambda items=itertools.chain.from_iterable(itertools.repeat(view)): next(items),
    "memoryview": lambda view: lambda buffer=memoryview(view): buffer[0],
    "ctypes": lambda view: lambda cell=ctypes.c_float.from_buffer(view): cell.value,
    "a Warp vector": lambda view: lambda: wp.types.vector(1, float)(view)[0],
    "a worker": lambda view: lambda: in_a_worker(view),
}


@pytest.mark.parametrize("follows", [False, True])
@pytest.mark.parametrize("every", [1, 10])
@pytest.mark.parametrize("make", READS.values(), ids=READS)
def test_a_view_shows_the_work_before_it(make, every, follows):
    x, calls = wp.zeros(1, device="cpu"), itertools.count(1)
    read = make(x.numpy())

    @captured
    def step():
        number = next(calls)
        bump(x)
        keep_python() if follows else None
        return read() if number % every == 0 else None

    with wp.ScopedDevice("cpu"):
        assert repeat(step, 30)[every - 1 :: every] == list(range(every, 31, every))
    assert stats(step).follows + (0 if follows else stats(step).replays) >= 23


def test_a_write_through_a_view_comes_after_the_work_before_it():
    @captured
    def step():
        keep_python()
        view = x.numpy()
        bump(x)
        view[0] *= 2.0
        bump(x)

    with wp.ScopedDevice("cpu"):
        x = zeros()
        repeat(step, 8)
    assert (x.numpy()[0], stats(step).follows) == (3 * 255, 6)


def test_plain_python_leaves_one_graph():
    draws = itertools.count()

    @captured
    def step():
        keep_python()
        number = next(draws)
        for index, x in enumerate(arrays):
            bump(x, max(number, index) * 2.0)

    with wp.ScopedDevice("cpu"):
        arrays = [zeros() for _ in range(5)]
        repeat(step, 8)
    assert (arrays[0].numpy()[0], stats(step).graphs, stats(step).follows) == (56, 1, 5)


def test_a_step_of_mostly_python_is_not_followed():
    step = captured(lambda: keep_python() or bump(x, float(sum([number % 2 for number in range(4000)]))))
    with wp.ScopedDevice("cpu"), pytest.warns(graphcap.FallbackWarning, match="too much Python"):
        x = zeros()
        repeat(step, 6)
    assert x.numpy()[0] == 12_000


def test_one_call_of_mostly_python_does_not_end_following():
    sizes = itertools.chain([1, 1, 1, 1, 4000], itertools.repeat(1))
    step = captured(lambda: keep_python() or bump(x, float(sum([number % 2 for number in range(next(sizes))]))))
    with wp.ScopedDevice("cpu"):
        x = zeros()
        repeat(step, 12)
    assert (x.numpy()[0], stats(step).follows) == (2000, 9)


@pytest.fixture
def as_on_a_gpu(device, monkeypatch):
    """On the CPU, the rules for a GPU, with nothing but unheard C code to read an array."""
    monkeypatch.setattr(lookout, "_may_see_memory", lookout._may_reach_a_gpu)
    real = lookout.Lookout.__init__
    monkeypatch.setattr(lookout.Lookout, "__init__", lambda self, flush, on_host: real(self, flush, False))


def unheard_reader(x):
    """A C function that reads the array past all hooks, as another library's would."""
    cell = ctypes.c_float()
    if x.device.is_cpu:
        return functools.partial(ctypes.CDLL(None).memcpy, ctypes.byref(cell), ctypes.c_void_p(x.ptr), 4), cell
    return functools.partial(
        ctypes.CDLL("libcuda.so.1").cuMemcpyDtoH_v2, ctypes.byref(cell), ctypes.c_void_p(x.ptr), 4
    ), cell


def from_a_waiting_thread(read, device):
    pool = ThreadPoolExecutor(1)

    def work():
        with device.context_guard:
            read()

    return lambda: pool.submit(work).result()


@pytest.mark.filterwarnings("ignore::graphcap.FallbackWarning")
@pytest.mark.parametrize("how", ["branch", "callback", "thread"])
def test_unheard_code_that_appears_late_sees_the_work_before_it(device, as_on_a_gpu, how):
    x, calls = zeros(), itertools.count(1)
    read, cell = unheard_reader(x)
    read = from_a_waiting_thread(read, device) if how == "thread" else read
    hooks = [lambda: None]

    @captured
    def step():
        keep_python()
        bump(x)
        if next(calls) % 10 == 0 and how != "callback":
            read()
        hooks[0]()

    for number in range(1, 61):
        hooks[0] = read if how == "callback" and number % 10 == 0 else hooks[-1]
        hooks[1:] = [lambda: None]
        step()
        assert cell.value == number // 10 * 10
    assert stats(step).follows > 45


@pytest.mark.parametrize("how", ["worker", "listed", "cupy"])
def test_another_library_in_a_rare_branch_sees_the_work_before_it(cuda, how):
    torch = pytest.importorskip("torch")
    x, calls, pool = zeros(), itertools.count(1), ThreadPoolExecutor(1)
    view = pytest.importorskip("cupy").asarray(x) if how == "cupy" else wp.to_torch(x)
    read = {
        "worker": lambda: pool.submit(lambda: view.item()).result(),
        "listed": lambda: torch.tensor([view[0], view[0]]).tolist()[0],
        "cupy": lambda: view[0].item(),
    }[how]

    @captured
    def step():
        bump(x)
        return read() if next(calls) % 10 == 0 else None

    assert [result for result in repeat(step, 60) if result] == [10, 20, 30, 40, 50, 60]
    assert stats(step).follows + stats(step).replays > 45
