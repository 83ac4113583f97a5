"""Holds the fuser to cases that neither a probe nor the self-check would be sure to catch."""

import signal
import types

import pytest

from graphcap._cuda.generated import GeneratedKernels
from graphcap._ir.footprints import Footprint
from graphcap._ir.heard import Work, views_in
from graphcap._ir.ops import Op
from graphcap._lower import proving
from graphcap._lower.fuse import fuse, kernels, samples, table

torch = pytest.importorskip("torch")
fusing = pytest.importorskip("fusing")
arena = pytest.importorskip("arena")
probes = pytest.importorskip("graphcap._torch.probes")
sequences = pytest.importorskip("_lower.fuse.test_sequences")


def fused(work, *inputs):
    """Fuse a function's ops, and require plain calls' bits of the result."""
    recorded = arena.Arena(work, inputs)
    found = fuse(recorded.works)
    fusing.assert_equal(recorded.run(found.steps), recorded.expected)
    return found


def last_op(work, *inputs):
    return arena.Arena(work, inputs, size=1 << 27).works[-1].heard


ROUNDS = {
    "gathers": lambda x, left, right, at: x[left] + x[right],
    "gathers by an index that changes": lambda x, left, right, at: x[(index := left % 15)] - x[index.add_(1)],
    "shifts": lambda x, left, right, at: torch.cat([x, x])[3:19],
    "transposes": lambda x, left, right, at: (x := x.view([2] * 4)) + x.transpose(at % 3, at % 3 + 1),
}


@pytest.mark.parametrize("name", ROUNDS)
def test_a_threads_work_does_not_double_with_each_round(name):
    def work(x, left, right):
        for at in range(12):
            x = ROUNDS[name](x, left, right, at).reshape(-1)
        return x

    found = fused(work, torch.arange(16.0), torch.randperm(16), torch.randperm(16))
    assert max(kernel.source.count("\n") for kernel in found.kernels) < 500


def test_many_writes_to_one_tensor_are_not_all_compared_with_each_other(monkeypatch):
    def work(x, y):
        for at in range(x.shape[1]):
            x[:, at] = y

    meetings, meet = [], kernels.meet
    monkeypatch.setattr(kernels, "_MOST_TOUCHES", 10)
    monkeypatch.setattr(kernels, "meet", lambda *given: meetings.append(None) or meet(*given))
    fused(work, torch.zeros(2, 60), torch.ones(2))
    assert len(meetings) < 60 * 20


def test_a_kernel_does_not_load_as_one_type_what_it_has_stored_as_another():
    found = fused(lambda x: x.add_(1).view(torch.int32) + 1, torch.arange(8.0))
    assert len(found.kernels) == 2


@pytest.mark.parametrize("has_scratch", [False, True])
def test_a_large_op_with_scratch_is_not_put_back_in_a_kernels_place(has_scratch):
    inputs = [torch.zeros(kernels.LARGE, dtype=dtype) for dtype in (torch.bool, torch.int8, torch.float32)]
    (work,) = arena.Arena(torch.where, inputs, size=1 << 23).works
    if has_scratch:
        work = Work(Op(arena.Torchs(Footprint(writes_all="it has scratch memory")), ()), work.heard)
    assert len(fuse([work]).kernels) == has_scratch


ON_LISTS = {
    "a tensor occurs twice": lambda a, b, c: torch._foreach_add_([a, a, b], [c, c, -c]),
    "two items overlap": lambda a, b, c: torch._foreach_mul_([a[:3], a[2:]], 2),
    "one item reads what another writes": lambda a, b, c: torch._foreach_copy_([a, b], [c, a]),
    "the factor is written": lambda a, b, c: torch._foreach_mul_([a[0], b], a[0]),
}


@pytest.mark.parametrize("name", ON_LISTS)
def test_an_op_on_lists_whose_items_depend_on_each_other_stays_torchs(name):
    assert table.spell(last_op(ON_LISTS[name], *torch.ones(3, 4))) is None


def test_an_op_on_lists_may_have_neighbours_and_repeat_what_it_only_reads():
    assert (
        len(table.spell(last_op(lambda a, b, c: torch._foreach_addcmul_([a, b], [c, c], [a, b]), *torch.ones(3, 4))))
        == 2
    )


@pytest.mark.parametrize("default", ["float64", "bfloat16"])
def test_integers_are_compared_with_a_float_in_the_default_dtype(default):
    torch.set_default_dtype(getattr(torch, default))
    try:
        found = fused(lambda x: [x >= 1e9, x > 300.5, x < 0.999999999, x > 0.5], torch.tensor([10**9 - 1, 301, 1, 0]))
    finally:
        torch.set_default_dtype(torch.float32)
    assert [op.arguments[1] for op in found.replaced] == [0.5]


@pytest.mark.parametrize(
    "work",
    [lambda x: torch.zeros(1 << 24), lambda x: torch.full((1 << 12, 1 << 12), 2.0), lambda x: x.new_ones(1 << 24)],
)
def test_a_large_fill_is_probed_on_little_memory(work):
    sample = samples.sample_of(last_op(work, torch.ones(3)))
    assert {view.size for view in views_in(sample[1:3])} == {samples.LENGTH}
    assert table.spell(sample)


def test_an_op_whose_probe_would_span_much_memory_stays_torchs():
    assert table.spell(last_op(lambda x: x[:, :3].sum(1), torch.empty(20, 1 << 20))) is None


@pytest.mark.parametrize(("dtype", "number"), [("float32", 0.3), ("float64", -1e9), ("int64", 1234), ("int32", -77)])
@pytest.mark.parametrize("spelling", ["gt", "ge"])
def test_a_probe_tells_how_an_op_compares_with_its_own_number(dtype, number, spelling):
    tensors = pytest.importorskip("graphcap._torch.tensors")
    sample = samples.sample_of(last_op(lambda x: x > number, torch.ones(3, dtype=getattr(torch, dtype))))

    def launcher(addresses):
        def at(view):
            start = addresses[view.buffer.start]
            data = tensors.bytes_at(torch.device("cpu"), (start, start + view.size * view.itemsize))
            return data.view(getattr(torch, view.dtype))

        return lambda: getattr(torch, spelling)(at(sample.arguments[0]), number, out=at(sample.outputs[0]))

    assert probes.agrees(sample, {}, launcher, torch.device("cpu")) == (spelling == "gt")


ODD_ARGUMENTS = {
    "integers with a fractional factor": lambda x: x.long().addcmul_(x.long(), x.long(), value=0.5),
    "a range that ends at a bool": lambda x: torch.ops.aten.arange.start_step(-5, False, 2),
    "a gradient that is broadcast": lambda x: torch.ops.aten.select_backward(x[0], [3, 3], -1, 0),
}


@pytest.mark.parametrize("name", ODD_ARGUMENTS)
def test_an_op_with_odd_arguments_stays_torchs(name):
    assert table.spell(last_op(ODD_ARGUMENTS[name], torch.ones(3))) is None


def test_an_op_without_outputs_does_not_keep_the_others_from_being_fused():
    recorded = arena.Arena(lambda x: torch._assert_async(x + 1 > 0), [torch.ones(1)])
    found = proving.Proving(recorded.works, None, GeneratedKernels(None, None)).fused
    assert [op.name for op in found.replaced] == ["add", "gt"]


def test_what_a_signal_handler_raises_in_a_probe_is_no_verdict(monkeypatch):
    def handler(*_):
        raise RuntimeError("the time is up")

    recorded = arena.Arena(lambda x: x + 1, [torch.ones(1)])
    proof = proving.Proving(recorded.works, types.SimpleNamespace(device=None), GeneratedKernels(None, None))
    monkeypatch.setattr(probes, "agrees", lambda *_: signal.raise_signal(signal.SIGINT))
    old = signal.signal(signal.SIGINT, handler)
    try:
        with pytest.raises(RuntimeError, match="the time is up"):
            proof.probe(None)
    finally:
        signal.signal(signal.SIGINT, old)
    assert proof.unmatched == []


@pytest.mark.parametrize("seed", range(200, 220))
def test_a_sequence_keeps_its_bits_where_freed_memory_is_used_again(seed):
    torch.manual_seed(seed)
    values = [torch.randint(-4, 5, shape).float() for shape in sequences.SHAPES]
    recorded = arena.Arena(sequences.program(seed, is_exact=True), [torch.randint(50, (5,)), *values])
    found = recorded.run(fuse(recorded.works).steps, seed)
    assert all(map(torch.equal, found, recorded.expected))


def test_fills_and_comparisons_with_numbers_pass_their_probes(device, torch, tier_2):
    def work(x):
        fills = (
            torch.zeros(3, 5, device=x.device),
            torch.full((), 0.3, device=x.device),
            x.new_ones(7),
            x.new_full([2], 4),
        )
        return [*fills, x > 0.3, x.half() == 0.3, x.long() <= 2, x.clamp(-0.3, 0.7)]

    tuner = fusing.tuned(work, [torch.randn(3, 5, device=str(device))])
    assert (tuner.form.fused_ops, list(tuner.findings.unmatched)) == (10, [])
