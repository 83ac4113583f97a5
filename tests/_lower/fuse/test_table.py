"""Holds each op of the table to eager, on torch's own samples for it.

A GPU must give the same bits, and pass each probe. The CPU rounds otherwise, so there the values must be close.
"""

import functools
import itertools
from unittest import mock

import pytest
from hypothesis import settings

from graphcap._cuda import compiler
from graphcap._lower.fuse import table

torch = pytest.importorskip("torch")
fusing = pytest.importorskip("fusing")
F = torch.nn.functional

_OTHER_NAMES = {
    "linalg_vector_norm": "linalg.vector_norm",
    "linalg_cross": "linalg.cross",
    "_to_copy": "to",
    "zero": "zero_",
    "index": "__getitem__",
    **{n: f"nn.functional.{n}" for n in "relu hardtanh silu gelu elu leaky_relu softplus mse_loss embedding".split()},
}
_WITHOUT_SAMPLES = {name for name in table.RULES if name.endswith("_backward")} | {
    "copy",
    "index_put",
    "scatter",
    "_to_copy",
}
"""Torch has no samples for these, or none that a graph can hold and the table takes. ``OWN_CASES`` covers them."""
NAMES = sorted(name for name in table.RULES if name not in _WITHOUT_SAMPLES and not name.startswith("_foreach_"))
_MOST_SAMPLES = 24


@functools.cache
def operators():
    """Torch's test package freezes the flags of its backends, and loads a profile for hypothesis, for the process."""
    found = {}
    with mock.patch.object(torch.backends, "disable_global_flags"):
        samples = pytest.importorskip("torch.testing._internal.common_methods_invocations")
    settings.load_profile("graphcap")
    for info in samples.op_db:
        found.setdefault(info.name, []).append(info)
    return found


def is_capturable(call):
    """Some samples have tensors on the host, or are read back."""
    listening = pytest.importorskip("graphcap._torch.listening")
    observed = pytest.importorskip("graphcap._torch.observed").ObservedOps()
    listening._Mode(lambda func, *given: observed.note(func, *given) or func(*given[0], **given[1])).run(call)
    return not observed.waits and not observed._needs_host and not observed._scalars and not synchronises(call)


def synchronises(call):
    if not torch.cuda.is_initialized():
        return False
    try:
        torch.cuda.set_sync_debug_mode("error")
        call()
    except RuntimeError:
        return True
    else:
        return False
    finally:
        torch.cuda.set_sync_debug_mode("default")


def on_device(index, device):
    if isinstance(index, tuple):
        return tuple(on_device(each, device) for each in index)
    return torch.as_tensor(index, device=device) if isinstance(index, list | torch.Tensor) else index


def calls_for(name, device, dtype):
    infos = [info for info in operators()[_OTHER_NAMES.get(name, name)] if dtype in info.supported_dtypes(device[:4])]
    samples = ((info, sample) for info in infos for sample in info.sample_inputs(device, dtype))
    calls = [functools.partial(info.op, each.input, *each.args, **each.kwargs) for info, each in samples]
    if name == "index":  # torch would upload a list of indices in each call
        calls = [functools.partial(call.func, call.args[0], on_device(call.args[1], device)) for call in calls]
        calls = [call for call in calls if not call()._is_view()]
    usable = [call for call in calls if "max_norm" not in call.keywords and name != "zero" and is_capturable(call)]
    usable = usable or [
        functools.partial(lambda call: call.args[0].clone().zero_(), c) for c in calls if name == "zero"
    ]
    return usable[:: len(usable) // _MOST_SAMPLES + 1]


def check(device, work, inputs, monkeypatch):
    if device.is_cpu:
        monkeypatch.setattr(fusing, "assert_equal", assert_close)
        monkeypatch.setattr("graphcap._torch.self_check._unequal", lambda *_: [])
    tuner = fusing.tuned(work, inputs)
    assert not tuner.findings.unmatched
    return tuner.form.fused_ops


def assert_close(ours, theirs):
    torch.testing.assert_close(ours, theirs, equal_nan=True, rtol=1e-4, atol=1e-5)


def dtypes_for(device):
    return [torch.float32, torch.int64] if device.is_cpu else [torch.float32, torch.int64, *OTHER_DTYPES]


OTHER_DTYPES = torch.bfloat16, torch.float16, torch.bool, torch.float64, torch.int32, torch.uint8


def compile_all(sources):
    for source in sources if compiler.version() is not None else ():
        assert b".entry fused" in compiler.compiled(source, "compute_80")


@pytest.mark.parametrize("name", NAMES)
def test_torchs_samples(device, trusting, sources, monkeypatch, name):
    calls = [call for dtype in dtypes_for(device) for call in calls_for(name, str(device), dtype)]
    assert check(device, lambda: [call() for call in calls], [], monkeypatch) > 0
    compile_all(sources if device.is_cpu else ())


def gradient_of(function):
    def work(x, y):
        with torch.enable_grad():
            leaf = x.detach().requires_grad_()
            return torch.autograd.grad(result := function(leaf), leaf, y.flatten()[: result.numel()].view_as(result))

    return work


def on_lists(name, *others, **options):
    def work(x, y):
        given = [{"list": [y, y[0]], "scalar": y[0, 0]}.get(str(each), each) for each in others]
        firsts = [x.abs(), x[0].abs()] if name in ("sqrt", "rsqrt", "log", "pow") else [x.clone(), x[0].clone()]
        made = [] if name in ("zero", "copy") else getattr(torch, f"_foreach_{name}")(firsts, *given, **options)
        getattr(torch, f"_foreach_{name}_")(firsts, *given, **options)
        return [*made, *firsts]

    return work


def masked_write(x, y):
    x[y > 0] = 0.25
    x[y[:, 0] > 0] = -2


def indexed_write(x, y):
    index = (y[0, :5] * 9).long() % 40 - 20
    x.index_put_((index,), y[1])
    x.index_put_((index, index % 8), y[0, 0])


_ACTIVATIONS = {
    **{name: getattr(F, name) for name in "relu hardtanh silu gelu elu leaky_relu softplus tanh sigmoid".split()},
    "gelu with tanh": functools.partial(F.gelu, approximate="tanh"),
    "elu in place": lambda x: F.elu_(x * 2, 0.7),
    "selu": F.selu,
    "mse_loss": lambda x: F.mse_loss(x, x.detach().flip(0)),
    "select": lambda x: x[:, 3],
    "slice": lambda x: x[2:-3, :5],
}
_ON_LISTS = [
    *((name,) for name in "neg abs sign sqrt rsqrt reciprocal exp log zero".split()),
    *itertools.product("add sub mul div".split(), ["list", 0.3, (0.3, -1.7)]),
    *itertools.product("mul div".split(), ["scalar"]),
    *itertools.product(["addcmul", "addcdiv"], ["list"], ["list"], [1, 0.3, (0.3, -1.7)]),
    *itertools.product(["lerp"], ["list"], [0.1, 0.9, "list"]),
    ("pow", 1.3),
    ("copy", "list"),
]
OWN_CASES = {
    **{f"the gradient of {name}": gradient_of(function) for name, function in _ACTIVATIONS.items()},
    **{f"foreach {' '.join(map(str, case))}": on_lists(*case) for case in _ON_LISTS},
    "foreach add with alpha": on_lists("add", "list", alpha=0.3),
    "numbers": lambda x, y: [
        x + 0.3,
        x * 0.3,
        x / 0.3,
        0.3 / x,
        0.3 - x,
        x.sub(y, alpha=0.3),
        x > 0.3,
        x.add(0.7, alpha=3),
    ],
    "powers": lambda x, y: [*(x.abs() ** power for power in (0, 1, 2, 3, 0.5, -0.5, -1, -2, 1.3)), 1.7**x],
    "conversions": lambda x, y: [
        (x.abs() * 9).to(to).to(x.dtype) for to in (torch.float32, torch.int64, *OTHER_DTYPES)
    ],
    "copies": lambda x, y: x[:, :4].copy_(y[:, 4:].float()),
    "scatter": lambda x, y: x.scatter(1, (y[:, :3] * 9).long() % 8, 0.3),
    "masked writes": masked_write,
    "indexed writes": indexed_write,
}


@pytest.mark.parametrize("name", OWN_CASES)
def test_own_cases(device, trusting, sources, monkeypatch, name):
    torch.manual_seed(0)
    for dtype in [torch.float32] if device.is_cpu else [torch.float32, torch.bfloat16, torch.float16]:
        inputs = [torch.randn(40, 8, dtype=dtype, device=str(device)) * 2 for _ in range(2)]
        assert check(device, OWN_CASES[name], inputs, monkeypatch) > 0
    compile_all(sources if device.is_cpu else ())


@pytest.mark.parametrize("rows", [1, 5, 16, 300])
@pytest.mark.parametrize("layout", ["rows", "columns", "strided"])
def test_short_reductions_keep_atens_order(cuda, tier_2, rows, layout):
    shaped = {"rows": lambda n: (rows, n), "columns": lambda n: (n, rows), "strided": lambda n: (rows, 2 * n)}[layout]
    inputs = [torch.randn(shaped(length), device="cuda") for length in (2, 3, 4, 7, 12, 17, 32, 33, 48, 63)]

    def work(*tensors):
        views = [x.T if layout == "columns" else x[:, ::2] if layout == "strided" else x for x in tensors]
        return [(x.sum(1), x.norm(dim=1), x.mean(1)) for x in views]

    tuner = fusing.tuned(work, inputs)
    assert (tuner.form.fused_ops, list(tuner.findings.unmatched)) == (30, [])
