import copy
import gc
import io
import operator
import pickle
import threading
import weakref
from types import SimpleNamespace

import numpy as np
import pytest
import warp as wp

from graphcap._ir.listener import active
from graphcap.errors import CaptureError

torch = pytest.importorskip("torch")

from torch.utils._python_dispatch import TorchDispatchMode  # noqa: E402

from graphcap.torch import TorchArray  # noqa: E402
from graphcap.torch._array import Ordering, SharedTensor, choose_ordering  # noqa: E402

VALUES = [[1.0, 2.0], [3.0, 4.0]]


@wp.struct
class Particle:
    mass: float


@pytest.fixture
def shared(device):
    return TorchArray(wp.array(VALUES, dtype=float))


@pytest.fixture
def plain(device):
    return torch.tensor(VALUES, device=str(device))


def test_memory_is_shared_in_both_directions(device):
    array = wp.zeros(3, dtype=float)
    tensor = TorchArray(array)
    assert tensor.wp_array is array
    assert (tensor.data_ptr(), str(tensor.device)) == (array.ptr, str(device))
    array.fill_(2.0)
    tensor[1] = 5.0
    assert array.numpy().tolist() == tensor.tolist() == [2.0, 5.0, 2.0]


def test_a_view_keeps_the_array_alive_and_no_longer(device):
    array = wp.ones(4, dtype=float)
    alive = weakref.ref(array)
    view = TorchArray(array)[1:]
    del array
    gc.collect()
    assert alive() is not None
    assert view.tolist() == [1.0] * 3
    del view
    gc.collect()
    assert alive() is None


@pytest.mark.parametrize(
    "name", ["add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul", "eq", "ne", "lt", "le", "gt", "ge"]
)
def test_binary_operators_give_plain_tensors(shared, plain, name):
    apply = getattr(operator, name)
    other = plain + 1
    cases = [(shared, other, plain, other), (other, shared, other, plain), (shared, shared, plain, plain)]
    if name != "matmul":
        cases += [(shared, 2, plain, 2), (2, shared, 2, plain)]
    for left, right, plain_left, plain_right in cases:
        result = apply(left, right)
        assert type(result) is torch.Tensor
        assert torch.equal(result, apply(plain_left, plain_right))


@pytest.mark.parametrize(
    "name",
    ["iadd", "isub", "imul", "itruediv", "ifloordiv", "imod", "ipow", "iand", "ior", "ixor", "ilshift", "irshift"],
)
def test_in_place_operators_write_warp_memory(device, name):
    array = wp.array([5, 6, 7], dtype=float if name == "itruediv" else int)
    tensor = TorchArray(array)
    expected = getattr(operator, name)(tensor.clone(), 2)
    assert getattr(operator, name)(tensor, 2) is tensor
    assert array.numpy().tolist() == expected.tolist()


@pytest.mark.parametrize(
    "use",
    [
        lambda t: -t,
        lambda t: abs(t),
        lambda t: ~(t > 2),
        lambda t: t[t > 2],
        lambda t: t[[1, 0]],
        lambda t: t.clone(),
        lambda t: t.double(),
        lambda t: t.max(dim=0).values,
        lambda t: t.new_zeros(2),
        lambda t: t.to_sparse().to_dense(),
        lambda t: torch.zeros_like(t),
        lambda t: torch.cat([t, t[:1]]),
        lambda t: torch.stack(tensors=(t, t), dim=1),
        lambda t: torch.clamp(t * 0, min=t),
        lambda t: torch.einsum("ij,jk->ik", [t, t]),
        lambda t: torch.nn.functional.linear(t, torch.nn.Parameter(t + 1)),
        lambda t: torch.nn.functional.normalize(t),
        lambda t: torch.vmap(lambda row: row * t[0])(t),
        lambda t: torch.func.grad(lambda x: (x * t).sum())(t + 1),
    ],
)
def test_functions_and_methods_give_plain_tensors(shared, plain, use):
    assert type(use(shared)) is torch.Tensor
    assert torch.equal(use(shared), use(plain))


@pytest.mark.parametrize(
    "use",
    [
        len,
        repr,
        str,
        lambda t: [row.tolist() for row in t],
        lambda t: 3.0 in t,
        lambda t: (float(t[0, 1]), int(t[1, 0]), bool(t[0, 0]), t[1, 1].item()),
        lambda t: f"{t[0, 1]:.2f} {t[0]}",
        lambda t: np.asarray(t.cpu()).tolist(),
        lambda t: (t.shape, t.dtype, t.device, t.stride(), t.requires_grad),
        lambda t: wp.from_torch(t).numpy().tolist(),
        lambda t: torch.from_dlpack(t).tolist(),
    ],
)
def test_python_protocols_match_a_tensor(shared, plain, use):
    assert use(shared) == use(plain)


def test_out_keyword_writes_warp_memory(shared, plain):
    assert torch.add(plain, 1, out=shared) is shared
    assert shared.wp_array.numpy().tolist() == (plain + 1).tolist()


@pytest.mark.parametrize(
    "view",
    [
        lambda t: t[0],
        lambda t: t[:, 1:][0],
        lambda t: t.T,
        lambda t: t.data,
        lambda t: t.detach(),
        lambda t: t.reshape(-1),
        lambda t: t.view(torch.int32).view(torch.float32),
        lambda t: t.split(1)[1],
        lambda t: next(iter(t)),
        lambda t: torch.narrow(input=t, dim=0, start=0, length=1),
        copy.copy,
    ],
)
@pytest.mark.parametrize("inference", [False, True])
def test_views_stay_ordered_and_write_through(shared, plain, view, inference):
    with torch.inference_mode(inference):
        result = view(shared)
        result.add_(1)
    view(plain).add_(1)
    assert isinstance(result, SharedTensor)
    assert result._warp_cuda_device is shared._warp_cuda_device
    assert shared.wp_array.numpy().tolist() == plain.tolist()


def test_a_slice_does_not_pass_for_the_whole_array(shared):
    assert not hasattr(shared[0], "wp_array")


def test_a_plain_alias_stays_plain(shared):
    for alias in (shared._tensor, shared.as_subclass(torch.Tensor)):
        assert alias.data_ptr() == shared.data_ptr()
        assert type(alias.copy_(shared)) is torch.Tensor


def test_another_subclass_gets_its_turn(shared, plain):
    class Tagged(torch.Tensor):
        pass

    tagged = plain.as_subclass(Tagged)
    for result in (shared + tagged, tagged + shared, torch.stack([shared, tagged]).sum(0)):
        assert type(result) is Tagged
        assert result.tolist() == (2 * plain).tolist()


def test_a_dispatch_mode_sees_what_it_would_for_a_tensor(shared, plain):
    class Ops(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.append(func)
            return func(*args, **(kwargs or {}))

    seen = []
    with Ops():
        plain[0].add_(plain[1] * 2)
    expected, seen = seen, []
    with Ops():
        tensor = TorchArray(shared.wp_array)
        tensor[0].add_(tensor[1] * 2)
    assert seen == expected


@pytest.mark.parametrize("pick", [lambda t: t, lambda t: t[1:]])
def test_a_compiled_function_takes_it_without_a_graph_break(shared, plain, pick):
    def reward(x):
        x += 1
        return (x[0] * 2).sum() + x.shape[0]

    torch.compiler.reset()
    compiled = torch.compile(reward, backend="eager", fullgraph=True)
    for _ in range(2):
        assert compiled(pick(shared)).item() == reward(pick(plain)).item()
    assert shared.wp_array.numpy().tolist() == plain.tolist()


DTYPES = [
    (wp.float16, (), torch.float16),
    (wp.bfloat16, (), torch.bfloat16),
    (wp.bool, (), torch.bool),
    (wp.int64, (), torch.int64),
    (wp.uint32, (), torch.uint32),
    (wp.vec3, (3,), torch.float32),
    (wp.vec2i, (2,), torch.int32),
    (wp.transform, (7,), torch.float32),
    (wp.mat33d, (3, 3), torch.float64),
]


@pytest.mark.parametrize(("dtype", "trailing", "expected"), DTYPES)
@pytest.mark.parametrize("shape", [(2,), (0,), (4, 0)])
def test_shapes_and_dtypes_empty_or_not(device, shape, dtype, trailing, expected):
    tensor = TorchArray(wp.zeros(shape, dtype=dtype))
    assert (tensor.shape, tensor.dtype, str(tensor.device)) == (shape + trailing, expected, str(device))
    assert tensor.zero_() is tensor


def test_a_strided_array(device):
    array = wp.array(np.arange(6), dtype=float)
    TorchArray(array[1::2]).zero_()
    assert array.numpy().tolist() == [0, 0, 2, 0, 4, 0]


@pytest.mark.parametrize(
    ("shape", "mark", "nworld", "expected"),
    [
        ((1, 2), "stride", 4, 4),
        ((1, 0), "batched", 4, 4),
        ((1, 2), "batched", np.int64(4), 4),
        ((1, 2), "stride", None, 1),
        ((1, 2), None, 4, 1),
        ((2, 2), "batched", 4, 2),
    ],
)
def test_nworld_expands_only_a_row_that_worlds_share(device, shape, mark, nworld, expected):
    array = wp.zeros(shape, dtype=wp.vec3)
    if mark == "stride":
        array.strides = (0, *array.strides[1:])
    if mark == "batched":
        array._is_batched = True
    tensor = TorchArray(array, nworld=nworld)
    array.fill_(1.0)
    assert tensor.shape == (expected, shape[1], 3)
    assert tensor.sum().item() == expected * shape[1] * 3


def test_gradients_are_shared(device):
    array = wp.array([1.0, 2.0], dtype=float, requires_grad=True)
    with torch.no_grad():
        tensor = TorchArray(array)
        tensor += 1
    (tensor * tensor).sum().backward()
    tensor[0].backward()
    assert array.grad.numpy().tolist() == tensor.grad.tolist() == [5.0, 6.0]


def test_gradients_of_an_expanded_row_are_summed(device):
    array = wp.ones((1, 2), dtype=float, requires_grad=True)
    array._is_batched = True
    TorchArray(array, nworld=3).sum().backward()
    assert array.grad.numpy().tolist() == [[3.0, 3.0]]


def test_an_integer_array_with_a_gradient_is_viewed_without_it(device):
    assert not TorchArray(wp.zeros(2, dtype=int, requires_grad=True)).requires_grad


def test_it_can_be_a_parameter(shared):
    module = torch.nn.ParameterList([torch.nn.Parameter(shared)]).float()
    module[0].sum().backward()
    torch.optim.SGD(module.parameters(), lr=1.0).step()
    assert shared.wp_array.numpy().tolist() == [[0.0, 1.0], [2.0, 3.0]]


@pytest.mark.parametrize("mode", [torch.inference_mode, lambda: torch.device("meta")])
def test_the_mode_it_was_made_in_leaves_no_trace(device, mode):
    array = wp.zeros(2, dtype=float)
    with mode():
        tensor = TorchArray(array)
    tensor += 1
    assert array.numpy().tolist() == [1.0, 1.0]


def save_and_load(tensor):
    file = io.BytesIO()
    torch.save(tensor, file)
    file.seek(0)
    return torch.load(file, weights_only=True)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda t: pickle.loads(pickle.dumps(t)), save_and_load])
def test_copies_are_plain_and_independent(shared, duplicate):
    whole, row = duplicate([shared, shared[1]])
    shared.zero_()
    assert type(whole) is type(row) is torch.Tensor
    assert (whole.tolist(), row.tolist()) == (VALUES, VALUES[1])


@pytest.mark.parametrize("move", [lambda t, other: t.set_(other), lambda t, other: setattr(t, "data", other)])
def test_it_cannot_be_parted_from_its_array(shared, plain, move):
    with pytest.raises(RuntimeError, match="would part a TorchArray"):
        move(shared, plain)
    assert shared.data_ptr() == shared.wp_array.ptr


def test_it_cannot_move_to_shared_memory():
    with pytest.raises(RuntimeError, match="share_memory_"):
        TorchArray(wp.zeros(2, dtype=float, device="cpu")).share_memory_()


def backwards(array):
    array.strides = (-array.strides[0],)
    return array


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: TorchArray(np.zeros(2)), TypeError, "needs a wp.array, not ndarray"),
        (lambda: TorchArray(wp.array(dtype=float)), ValueError, "type annotation"),
        (lambda: TorchArray(wp.zeros(2, dtype=Particle)), TypeError, "no dtype for an array of .*Particle"),
        (lambda: TorchArray(backwards(wp.zeros(2))), ValueError, "negative strides"),
        (lambda: TorchArray(wp.zeros(2), nworld=0), ValueError, "nworld must be at least 1"),
        (lambda: TorchArray(wp.zeros(2), nworld=2.0), TypeError, "nworld must be an integer"),
    ],
)
def test_bad_input(device, make, error, message):
    with pytest.raises(error, match=message):
        make()


@pytest.mark.parametrize(
    ("torch_stream", "warp_stream", "state", "expected"),
    [
        (7, 7, "", Ordering.NOTHING),
        (0, None, "", Ordering.NOTHING),
        (0, 7, "blocking", Ordering.NOTHING),
        (0, 7, "", Ordering.EVENTS),
        (8, 7, "blocking", Ordering.EVENTS),
        (8, None, "blocking", Ordering.EVENTS),
        (8, 7, "recording", Ordering.NOTHING),
        (8, 7, "torch-captures", Ordering.NOTHING),
        (8, 7, "torch-captures warp-captures", Ordering.NOTHING),
        (7, 7, "warp-captures", Ordering.NOTHING),
        (8, 7, "warp-captures", Ordering.WARP_STREAM),
        (0, 7, "warp-captures blocking", Ordering.WARP_STREAM),
        (8, 7, "warp-captures other-thread", Ordering.NOTHING),
    ],
)
def test_choice_of_ordering(monkeypatch, torch_stream, warp_stream, state, expected):
    state = state.split()
    capturing = "warp-captures" in state
    stream = SimpleNamespace(cuda_stream=warp_stream, is_blocking="blocking" in state, is_capturing=capturing)
    thread = threading.get_ident() if "recording" in state else -1 if "other-thread" in state else 0
    monkeypatch.setattr(active, "thread", thread)
    monkeypatch.setattr("graphcap.torch._array.side_stream", lambda ordinal: torch_stream)
    monkeypatch.setattr("graphcap.torch._array.torch_is_capturing", lambda device: "torch-captures" in state)
    assert choose_ordering(SimpleNamespace(ordinal=0, stream=stream, captures=capturing)) is expected


@wp.kernel
def slow_add(x: wp.array[float], rounds: int, amount: float):
    noise = float(wp.tid())
    for _ in range(rounds):
        noise = wp.sin(noise) + 1.0
    # Always true, but the compiler cannot drop the loop.
    if noise > -1.0:
        x[wp.tid()] += amount


def add_slowly(array, amount):
    wp.launch(slow_add, dim=len(array), inputs=[array, 200_000, amount])


def stall_torch():
    torch.cuda._sleep(20_000_000)


@pytest.fixture(params=["default", "side", "warp's", "default, Warp non-blocking", "side, Warp on default"])
def streams(request, cuda):
    """Each pairing of torch's and Warp's current streams."""
    torch_stream, warp_stream = torch.cuda.default_stream(), cuda.stream
    owner = torch.cuda.Stream()
    if request.param.startswith("side"):
        torch_stream = owner
    if request.param == "warp's":
        torch_stream = wp.stream_to_torch(warp_stream)
    if request.param.endswith("on default"):
        warp_stream = cuda.null_stream
    if request.param.endswith("non-blocking"):
        warp_stream = request.getfixturevalue("non_blocking_stream")
    with wp.ScopedStream(warp_stream), torch.cuda.stream(torch_stream):
        yield
        torch.cuda.synchronize()


@pytest.fixture
def non_blocking_stream(cuda):
    # Not one of torch's pooled streams: Warp unregisters a handle for everybody when its wrapper dies.
    driver = pytest.importorskip("cuda.bindings.driver")
    cuda.make_current()
    _, handle = driver.cuStreamCreate(driver.CUstream_flags.CU_STREAM_NON_BLOCKING.value)
    stream = wp.Stream(cuda, cuda_stream=int(handle))
    assert not stream.is_blocking
    return stream


# The first use of a kernel or of an allocation size can synchronise, which would hide a race.
ROUNDS = 3


@pytest.mark.parametrize("read", [lambda t: t * 1, lambda t: torch.cat(tensors=[t]), lambda t: t.clone()])
def test_a_read_waits_for_warp(streams, read):
    array = wp.zeros(4, dtype=float)
    tensor = TorchArray(array)
    for tensor_or_view in (tensor, tensor[:]):
        array.zero_()
        for count in range(1, ROUNDS + 1):
            add_slowly(array, 1.0)
            assert read(tensor_or_view).tolist() == [count] * 4


def test_a_write_through_a_view_runs_between_warp_launches(streams):
    array = wp.zeros(4, dtype=float)
    view = TorchArray(array)[:]
    for _ in range(ROUNDS):
        add_slowly(array, 1.0)
        view.mul_(2)
        stall_torch()
        view.mul_(2)
        wp.launch(slow_add, dim=4, inputs=[array, 0, 1.0])
    torch.cuda.synchronize()
    assert array.numpy().tolist() == [105.0] * 4


def test_warp_does_not_overwrite_what_torch_has_yet_to_read(streams):
    array = wp.zeros(4, dtype=float)
    tensor = TorchArray(array)
    for _ in range(ROUNDS):
        array.fill_(1.0)
        stall_torch()
        before = tensor.clone()
        array.zero_()
        assert before.tolist() == [1.0] * 4


def test_real_streams_that_need_no_ordering(cuda):
    assert choose_ordering(cuda) is Ordering.NOTHING
    with torch.cuda.stream(wp.stream_to_torch(cuda)):
        assert choose_ordering(cuda) is Ordering.NOTHING
    with torch.cuda.stream(torch.cuda.Stream()):
        assert choose_ordering(cuda) is Ordering.EVENTS


def test_it_is_recorded_by_a_torch_capture(cuda):
    array = wp.zeros(4, dtype=float)
    tensor = TorchArray(array)
    tensor[1:] += 1
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        tensor[1:] += 1
    graph.replay()
    graph.replay()
    torch.cuda.synchronize()
    assert array.numpy().tolist() == [0.0, 3.0, 3.0, 3.0]


@pytest.mark.parametrize("side", [False, True])
def test_writes_are_recorded_by_a_warp_capture(cuda, side):
    array = wp.zeros(4, dtype=float)
    tensor = TorchArray(array)
    tensor[1:] += 1
    with torch.cuda.stream(torch.cuda.Stream() if side else None), wp.ScopedCapture(force_module_load=False) as capture:
        tensor[1:] += 1
    wp.capture_launch(capture.graph)
    wp.capture_launch(capture.graph)
    assert array.numpy().tolist() == [0.0, 3.0, 3.0, 3.0]


def test_a_new_tensor_in_a_warp_capture_is_refused(cuda):
    tensor = TorchArray(wp.zeros(4, dtype=float))
    # Leaves a free block for Warp's stream in torch's cache, since cudaMalloc would end the capture first.
    with torch.cuda.stream(wp.stream_to_torch(cuda)):
        tensor.mul(2)
    with pytest.raises(CaptureError, match="mul made a new tensor"), wp.ScopedCapture(force_module_load=False):
        tensor.mul(2)
