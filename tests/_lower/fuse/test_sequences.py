"""Generated sequences of ops must give eager's bits when they are fused.

On a GPU the data is random, and the spellings are probed as usual. The CPU's own kernels round otherwise, so there the
data is small whole numbers, the ops are exact on those, and every spelling is taken on trust.
"""

import random

import pytest

from graphcap._cuda import compiler

torch = pytest.importorskip("torch")
fusing = pytest.importorskip("fusing")

ROWS = 6
SHAPES = [(ROWS, 3), (ROWS, 4), (ROWS,), (ROWS, 4, 3), (3,), (), (4, ROWS), (ROWS, 1), (ROWS, 12)]


def tame(x):
    return x.clamp(-8, 8)


def some_axis(pick, x):
    return pick.randrange(x.dim())


def a_view(pick, x):
    if not x.dim():
        return x[None]
    axis = some_axis(pick, x)
    start = pick.randrange(x.shape[axis])
    views = [
        lambda: x.narrow(axis, start, pick.randint(1, x.shape[axis] - start)),
        lambda: x.select(axis, start),
        lambda: x.transpose(axis, 0),
        lambda: x[(slice(None),) * axis + (slice(None, None, 2),)],
        lambda: x.reshape(-1),
        lambda: x.reshape(2, -1) if x.numel() % 2 == 0 else x,
        lambda: x.unsqueeze(axis) if x.dim() < 3 else x,
    ]
    return pick.choice(views)()


def partner(pick, x, values):
    """Another value that can be broadcast to ``x``."""

    def fits(y):
        return y.dim() <= x.dim() and all(b in (1, a) for a, b in zip(x.shape[::-1], y.shape[::-1], strict=False))

    return pick.choice([y for y in values if fits(y)])


def apart(x, y):
    """Torch leaves a write undefined whose operands overlap it, so they get a copy that the fuser must not lose."""
    return y + 0 if x.untyped_storage().data_ptr() == y.untyped_storage().data_ptr() else y


def arithmetic(pick, x, y, index, is_exact):
    exact = [
        lambda: tame(x + y),
        lambda: tame(x * y),
        lambda: tame(x.sub(y, alpha=2)),
        lambda: torch.where(x > y, x, 1 - y),
        lambda: torch.maximum(x, y) + 0,
        lambda: ((x < 1) & (y != 0)).to(x.dtype),
        lambda: (x.long() % 3).to(x.dtype),
        lambda: x.abs().masked_fill(y > 0, 2),
        lambda: tame(torch.addcmul(x, x, y, value=-1)),
    ]
    rounding = [lambda: x.tanh() * 3.1, lambda: (x / 3).exp().log1p(), lambda: x / (y * y + 0.3), lambda: x.sigmoid()]
    return pick.choice(exact if is_exact else exact + 2 * rounding)()


def reduction(pick, x, y, index, is_exact):
    axis, keeps = some_axis(pick, x := x if x.dim() else x[None]), pick.random() < 0.5
    exact = [lambda: tame(x.sum(axis, keeps)), lambda: (x + 0).amax(axis, keeps), lambda: (x > 0).any(axis).to(x.dtype)]
    rounding = [lambda: x.mean(axis, keeps), lambda: x.norm(dim=axis, keepdim=keeps), lambda: x.sum()]
    return pick.choice(exact if is_exact else exact + rounding)()


def movement(pick, x, y, index, is_exact):
    axis, y = some_axis(pick, x := x if x.dim() else x[None]), y.expand_as(x)
    picked, sizes = index % x.shape[axis], [*x.shape[:axis], x.shape[axis] + 2, *x.shape[axis + 1 :]]
    moves = [
        lambda: torch.cat([x, y], axis),
        lambda: torch.cat([x, -y, y, x + 1, x], axis),
        lambda: torch.stack([x, y], pick.randint(0, x.dim())),
        lambda: x[(slice(None),) * axis + (picked - x.shape[axis],)],
        lambda: x.index_select(axis, picked),
        lambda: x.gather(axis, y.abs().long() % x.shape[axis]),
        lambda: torch.ops.aten.slice_backward(x, sizes, axis, 1, -1, 1),
        lambda: torch.ops.aten.select_backward(x, [3, *x.shape], 0, -2),
        lambda: tame(torch.linalg.cross(x, y, dim=axis)) if x.shape[axis] == 3 else x.contiguous(),
        lambda: x.flip(axis),
    ]
    return result if (result := pick.choice(moves)()).numel() < 500 and result.dim() < 4 else x


def write(pick, x, y, index, is_exact):
    y, x = apart(x, y), x if x.dim() else x[None]
    writes = [
        lambda: x.add_(y).clamp_(-8, 8),
        lambda: x.copy_(y),
        lambda: x.copy_(x.amin(0, True) + 1).clamp_(-8, 8),
        lambda: x.fill_(pick.randint(-2, 2)),
        lambda: x.masked_fill_(y > 0, 1),
        lambda: x.index_put_((index % len(x),), torch.full((), 3, dtype=x.dtype, device=x.device)),
        lambda: x.index_copy_(0, index[:1] % len(x), -x[-1:]),
        lambda: (torch._foreach_add_([x], 1), x.clamp_(-8, 8))[1],
    ]
    return pick.choice(writes)()


def program(seed, is_exact, length=24):
    def work(index, *values):
        pick, values = random.Random(seed), list(values)
        for _ in range(length):
            x = pick.choice(values[-5:] if pick.random() < 0.7 else values)
            x = a_view(pick, x) if pick.random() < 0.4 else x
            kind = pick.choice([arithmetic] * 4 + [reduction, movement, movement, write, write])
            values.append(kind(pick, x, partner(pick, x, [*values, x]), index, is_exact))
            if len(values) > 8 and pick.random() < 0.5:  # its memory may be used again
                del values[pick.randrange(len(values) - 1)]
        return values[-3:]

    return work


def check(device, seed, dtype):
    is_exact = device.is_cpu
    torch.manual_seed(seed)
    index = torch.zeros(5, dtype=torch.int64, device=str(device))
    values = [torch.zeros(shape, dtype=dtype, device=str(device)) for shape in SHAPES]

    def refill():
        index.random_(50)
        for tensor in values:
            tensor.random_(-4, 5) if is_exact else tensor.normal_(0, 2)

    refill()
    return fusing.tuned(program(seed, is_exact), [index, *values], refill)


@pytest.mark.parametrize("seed", range(60))
def test_a_sequence_keeps_its_bits(device, trusting, seed):
    dtype = torch.float32 if device.is_cpu or seed % 3 else (torch.bfloat16, torch.float16)[seed % 2]
    tuner = check(device, seed, dtype)
    assert tuner.form.fused_ops > 2 * tuner.form.kernels > 0
    assert device.is_cpu or not tuner.findings.unmatched


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16", "float64"])
def test_the_kernels_compile_to_ptx(device, trusting, sources, dtype):
    if compiler.version() is None:
        pytest.skip("needs NVRTC")
    for seed in range(100, 103):
        check(device, seed, getattr(torch, dtype))
    assert sources
    for source in sources:
        assert b".entry fused" in compiler.compiled(source, "compute_80")
