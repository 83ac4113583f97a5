"""What a replay returns cannot be told from eager's, and torch's own state is left as eager leaves it."""

import collections
import contextlib
import gc
import os
import random
import subprocess
import sys

import numpy as np
import pytest
import warp as wp
from support import assert_modes, bump, repeat, twins, value, zeros

from graphcap import captured, stats

pytestmark = pytest.mark.filterwarnings("ignore::graphcap.FallbackWarning")


def traits(torch, result, older):
    """All that Python can tell about some tensors, and about what they share with each other and with older ones."""
    made = [leaf for leaf in torch.utils._pytree.tree_leaves(result) if isinstance(leaf, torch.Tensor)]
    everything = [*made, *older]
    found = [type(result).__name__]
    for tensor in made:
        found += [type(tensor).__name__, tensor.tolist(), tensor.stride(), tensor.storage_offset(), vars(tensor)]
        found += [tensor.is_inference(), tensor._is_view(), [tensor._base is other for other in everything]]
        found += [[torch._C._is_alias_of(tensor, other) for other in everything]]
    for tensor in (tensor for tensor in made if not tensor.is_inference()):
        torch._C._increment_version([tensor])
        found.append([other._version for other in everything if not other.is_inference()])
    return found


def tagged(torch, a):
    class Obs(torch.Tensor):
        pass

    def step():
        obs = (a * 2).as_subclass(Obs)
        obs.units = ["m"]
        return obs

    return step


def in_inference_mode(torch, a):
    return torch.inference_mode()(lambda: (a + 1, (a + 2)[0], a[1]))


RESULTS = {
    "named tuple": lambda torch, a: lambda: a.max(dim=1),
    "subclass with attributes": tagged,
    "view and its base": lambda torch, a: lambda: ((b := a + 1)[1], b, b.T),
    "view alone": lambda torch, a: lambda: (a + 1)[:, 1],
    "view of an input": lambda torch, a: lambda: (a.add_(1)[1], a.detach()),
    "detached twin": lambda torch, a: lambda: (b := a * 2, b.detach()),
    "edited in place": lambda torch, a: lambda: (a + 1).mul_(2).add_(1),
    "transposed layout": lambda torch, a: lambda: a.T + 1,
    "inference mode": in_inference_mode,
}


@pytest.mark.parametrize("name", RESULTS)
def test_results_cannot_be_told_from_eagers(device, torch, name):
    def history(decorate):
        a = torch.arange(6.0, device=device.alias).view(2, 3).clone()
        step = decorate(RESULTS[name](torch, a))
        results = repeat(step, 4)
        return [traits(torch, result, [a]) for result in results], results, step

    ours, results, step = history(captured)
    assert ours == history(lambda step: step)[0]
    assert_modes(step, eager=1, captures=1, replays=2)
    assert name != "subclass with attributes" or results[2].units is not results[3].units


def test_an_arrays_own_attributes_are_not_shared(device):
    x = zeros()

    @captured
    def step():
        copy = wp.clone(x)
        copy.notes = []
        return copy

    assert len({id(result.notes) for result in repeat(step, 4)}) == 4
    assert_modes(step, eager=1, captures=1, replays=2)


def test_writes_are_counted_for_autograd(device, torch):
    state, weight = torch.ones(4, device=device.alias), torch.ones(4, device=device.alias, requires_grad=True)
    part, apart = state[:2], state.data
    step = captured(lambda action: (state.add_(1), part.mul_(2), apart.sub_(1), action.neg_()) and None)
    for number in range(1, 13):
        loss, action = (weight * state).sum(), torch.ones(4, device=device.alias)
        step(action)
        assert (state._version, apart._version, action._version) == (2 * number, number, 1)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()
    assert stats(step).replays >= 3


@pytest.mark.parametrize("other", ["conj", "inference", "sparse", "meta"])
def test_a_lookalike_tensor_misses(device, torch, other):
    with torch.inference_mode():
        unwritable = torch.tensor([1j, 2], device=device.alias)
    a = torch.tensor([1j, 2], device=device.alias)
    given = {"conj": a.conj(), "inference": unwritable, "sparse": a.to_sparse(), "meta": a.to("meta")}[other]

    def outcome(step):
        try:
            return repr(step(given))
        except RuntimeError as error:
            return str(error)

    plain = (lambda t: t.mul_(1)) if other == "inference" else (lambda t: t * 1j)
    step = captured(plain)
    for _ in range(4):
        step(a if other == "conj" else a.clone())
    assert stats(step).replays == 2
    assert outcome(step) == outcome(plain)


def test_inference_mode_entered_in_a_step_that_turns_eager(device, torch):
    tensor, x = torch.ones(1, device=device.alias), zeros()

    @captured
    @torch.inference_mode()
    def step():
        tensor + 1
        bump(x)
        torch._C._set_print_stack_traces_on_fatal_signal(False)

    for _ in range(4):
        step()
        assert torch.zeros(1).item() == 0
    assert (value(x), torch._C._len_torch_dispatch_stack()) == (4, 0)
    assert_modes(step, eager=3, captures=1, reason="it calls")


@contextlib.contextmanager
def setting(owner, name, new):
    old = getattr(owner, name)
    setattr(owner, name, new)
    try:
        yield
    finally:
        setattr(owner, name, old)


@contextlib.contextmanager
def threads(torch, count):
    old = torch.get_num_threads()
    torch.set_num_threads(old + count)
    yield
    torch.set_num_threads(old)


SETTINGS = {
    "benchmark": (
        lambda torch: torch.backends.cudnn.benchmark,
        lambda torch: setting(torch.backends.cudnn, "benchmark", True),
    ),
    "threads": (lambda torch: torch.get_num_threads(), lambda torch: threads(torch, 1)),
    "autocast": (lambda torch: torch.is_autocast_enabled("cpu"), lambda torch: torch.autocast("cpu")),
    "anomalies": (lambda torch: torch.is_anomaly_enabled(), lambda torch: torch.autograd.set_detect_anomaly(True)),
}


@pytest.mark.parametrize("name", SETTINGS)
def test_a_setting_that_the_step_reads_is_guarded(device, torch, name):
    (read, change), x = SETTINGS[name], zeros()
    step = captured(lambda: (bump(x), read(torch))[1])
    before = repeat(step, 4)[-1]
    assert_modes(step, eager=1, captures=1, replays=2)
    with change(torch):
        assert step() == read(torch) != before


def test_the_attention_kernel_that_the_caller_chooses(device, torch):
    attention = pytest.importorskip("torch.nn.attention")
    q = torch.randn(1, 2, 256, 64, device=device.alias, dtype=torch.bfloat16)
    plain = lambda: torch.nn.functional.scaled_dot_product_attention(q, q, q)  # noqa: E731
    step = captured(plain)
    repeat(step, 4)
    with attention.sdpa_kernel(attention.SDPBackend.MATH):
        assert torch.equal(repeat(step, 3)[-1], plain())
    assert_modes(step, eager=1, captures=2, replays=4)


def under_a_dispatch_mode(torch, step, a):
    with pytest.importorskip("torch.utils.flop_counter").FlopCounterMode(display=False) as counter:
        return step(a), counter.get_total_flops()


def under_a_function_mode(torch, step, a):
    class Negating(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            return -func(*args) if func is torch.sin else func(*args, **kwargs or {})

    with Negating():
        return step(a)


def with_tangents(torch, step, a):
    with (ad := torch.autograd.forward_ad).dual_level():
        return tuple(ad.unpack_dual(step(ad.make_dual(a, a))))


AROUND = {
    "dispatch mode": under_a_dispatch_mode,
    "function mode": under_a_function_mode,
    "tangents": with_tangents,
    "vmap": lambda torch, step, a: torch.vmap(step)(a.expand(2, 3, 3)),
    "grad": lambda torch, step, a: torch.func.grad(lambda b: step(b).sum())(a),
    "functionalize": lambda torch, step, a: torch.func.functionalize(step)(a),
    "jit.trace": lambda torch, step, a: torch.jit.trace(lambda b: step(b), a, check_trace=False)(a + 1),
    "compile": lambda torch, step, a: torch.compile(lambda b: step(b) + 1, backend="eager")(a),
    "compile directly": lambda torch, step, a: torch.compile(step, backend="eager")(a),
    "autocast": lambda torch, step, a: torch.autocast(a.device.type)(step)(a),
    "checkpoint": lambda torch, step, a: torch.autograd.grad(
        torch.utils.checkpoint.checkpoint(step, b := a.clone().requires_grad_(), use_reentrant=False).sum(), b
    ),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("inside", [False, True], ids=["around", "inside"])
@pytest.mark.parametrize("name", AROUND)
def test_a_mode_or_transform_gives_eagers_result(device, torch, name, inside):
    pytest.importorskip("torch.utils.checkpoint")
    if name == "jit.trace" and not hasattr(torch.jit, "trace"):
        pytest.skip("this torch has no TorchScript")
    a = torch.rand(3, 3, device=device.alias)
    plain = lambda b: torch.sin(b @ b)  # noqa: E731
    step = captured(plain)
    repeat(step, 3, a)
    assert stats(step).replays == 1
    ours = captured(lambda: AROUND[name](torch, plain, a)) if inside else lambda: AROUND[name](torch, step, a)
    for _ in range(4):
        a.add_(1)
        torch.testing.assert_close(ours(), AROUND[name](torch, plain, a), rtol=0, atol=0)
    assert torch.equal(step(a), plain(a))


OPS = {
    "fft": (lambda torch, a: torch.fft.ifft2(torch.fft.fft2(a) * 2).real + 1, True),
    "inverse": (lambda torch, a: torch.linalg.inv_ex(a).inverse @ a, True),
    "draws": (lambda torch, a: torch.randn_like(a) + torch.bernoulli(a / a.max()) + a.clone().uniform_(), True),
    "eigvalsh": (lambda torch, a: torch.linalg.eigvalsh(a), False),
    "csr": (lambda torch, a: a.to_sparse_csr() @ a[0], False),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", OPS)
def test_ops_that_no_graph_may_hold(device, torch, name):
    op, replays = OPS[name]

    def history(decorate):
        torch.manual_seed(0)
        a = torch.rand(6, 6, device=device.alias)
        step, results = decorate(lambda: op(torch, a.add_(torch.eye(6, device=a.device)))), []
        for _ in range(5):
            results.append(step())
            if device.is_cuda:
                torch.backends.cuda.cufft_plan_cache.clear()
        return results, step

    ours, step = history(captured)
    torch.testing.assert_close(ours, history(lambda step: step)[0], rtol=0, atol=0)
    assert stats(step).replays == 3 * replays, stats(step)


def test_the_workspace_of_products_outlives_its_first_graph_and_torchs_clearing(cuda):
    torch = pytest.importorskip("torch")
    a, bias = torch.randn(64, 65536, device="cuda"), torch.ones(64, device="cuda")
    for _ in range(2):
        step = None
        gc.collect()
        step = captured(lambda: torch.addmm(bias, a, a.T) + a @ a.T)
        want = repeat(step, 4)[0]
    torch._C._cuda_clearCublasWorkspaces()
    torch.cuda.empty_cache()
    others = [torch.zeros(1 << size, device="cuda") for size in range(16, 25)]
    assert torch.equal(step(), want)
    assert not any(other.any() for other in others)
    assert_modes(step, eager=1, captures=1, replays=3)


PROGRAM = """
import gc, sys, warnings, torch, graphcap
warnings.simplefilter("ignore")
a, total = torch.rand(2048, 2048, device="cuda"), torch.zeros((), device="cuda")
class Env:
    @graphcap.captured
    def step(self):
        total.add_(((a @ a) @ torch.randn_like(a)).isfinite().all())
for _ in range(3):
    env = Env()
    for _ in range(20):
        env.step()
    del env
    gc.collect()
print(total.item(), graphcap.stats(Env.step).replays, "torch._dynamo" in sys.modules)
"""


@pytest.mark.parametrize(
    ("allocator", "replays"), [("", 54), ("expandable_segments:True", 54), ("backend:cudaMallocAsync", 54)]
)
def test_a_process_that_uses_only_torch(cuda, allocator, replays):
    pytest.importorskip("torch")
    environment = os.environ | {"PYTORCH_CUDA_ALLOC_CONF": allocator}
    done = subprocess.run([sys.executable, "-c", PROGRAM], env=environment, capture_output=True, text=True, check=False)
    assert (done.returncode, done.stdout.splitlines()[-1:]) == (0, [f"60.0 {replays} False"]), done.stderr[-2000:]


def test_an_out_tensor_of_the_wrong_size_is_resized_on_each_call(device, torch):
    a, out = torch.arange(4.0, device=device.alias), torch.empty(0, device=device.alias)
    step = captured(lambda: torch.add(a, 1, out=out) is out)
    for _ in range(4):
        out.resize_(0)
        assert (step(), out.tolist()) == (True, [1, 2, 3, 4])
    assert stats(step).replays == 0


def test_a_plan_keeps_no_view_of_an_input(device, torch):
    a, b = torch.zeros(2, device=device.alias), torch.ones(2, device=device.alias)
    step = captured(lambda: (a[1:], a.detach()))
    repeat(step, 4)
    assert_modes(step, eager=1, captures=1, replays=2)
    torch.utils.swap_tensors(a, b)
    assert step()[0].tolist() == [1]


def test_a_step_may_keep_random_streams_of_its_own(torch, device):
    def make():
        x, own = torch.zeros(2, device=wp.device_to_torch(device)), [torch.get_rng_state(), random.getstate()]

        def step():
            outer = torch.get_rng_state(), random.getstate()
            torch.set_rng_state(own[0]), random.setstate(outer[1])
            x.add_(torch.rand(2).to(x.device) + random.random())
            own[0] = torch.get_rng_state()
            torch.set_rng_state(outer[0])

        return step, lambda step, _: (step(), torch.rand(1), random.random()), x

    twins(make)


def test_a_sample_passes_through_map_and_a_named_tuple(torch, device):
    sample_type = collections.namedtuple("Sample", "states rewards")

    def make():
        table = np.arange(20.0).reshape(10, 2)

        def to_torch(rows):
            return torch.tensor(rows, device=wp.device_to_torch(device))

        def step():
            picks = np.random.randint(0, 10, size=3)
            sample = sample_type(*tuple(map(to_torch, (table[picks], table[picks, 0]))))
            return sample.states.sum(1) * sample.rewards

        return step, lambda step, _: step(), table

    twins(make)


def test_a_number_becomes_a_variable_in_a_step_with_only_torch_on_the_cpu():
    torch = pytest.importorskip("torch")

    def make():
        x = torch.zeros(2)
        return lambda amount: x.add_(amount).sum(), lambda step, number: step(number / 7), x

    twins(make)


@pytest.mark.parametrize(
    ("work", "captures"),
    [
        (lambda torch, x: (x + 1).sin().sum(0), 1),
        (lambda torch, x: (x + 1) @ x, 2),
        (lambda torch, x: x + torch.cudnn_is_acceptable(x), 2),
    ],
    ids=["pointwise", "a product", "a question"],
)
def test_a_librarys_settings_are_guarded_only_where_they_may_matter(device, torch, monkeypatch, work, captures):
    x = torch.rand(4, 4, device=str(device))
    step = captured(lambda: work(torch, x))
    for is_enabled in (True, False):
        monkeypatch.setattr(torch.backends.cudnn, "enabled", is_enabled)
        assert all(torch.equal(step(), work(torch, x)) for _ in range(8))
    found = stats(step)
    assert (found.captures, found.replays) == (captures, 15 - captures)
