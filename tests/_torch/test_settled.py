"""A replay remembers what the last one has worked out, and notices when that no longer holds."""

import gc

import pytest
from support import has_graphs, segments_of, twins
from training_support import Learner, assert_in_graphs, records_of, steps

import graphcap
from graphcap._ir.runs import FromGuard, FromStatement
from graphcap._torch import checks, results, tensors
from graphcap._torch.copying import Copier
from graphcap._torch.picking import items_at, operands_at

pytestmark = pytest.mark.filterwarnings("ignore::graphcap.RecaptureWarning")
LATE = 25


@pytest.mark.parametrize("places", [[], [2], [2, 0, 2]])
def test_picked_items_are_a_tuple(places):
    assert items_at(places)("abc") == tuple("abc"[at] for at in places)


def test_operands_are_picked_from_both_lists():
    assert operands_at([FromStatement(1), FromGuard(0), FromStatement(0)])(["a"], ["b", "c"]) == ["c", "a", "b"]


@pytest.mark.parametrize("has_gradients", [False, True])
def test_a_remembered_layout_passes_no_other(torch, device, has_gradients):
    model, names = torch.zeros(2, 3, 1, device=str(device)), {"facts": tensors.kind_and_shape}
    names["expected"] = tensors.kind_and_shape(model)
    source = checks.any_mismatch(["t"], ["facts(t) != expected"], lambda value: (names.update(c=value), "c")[1])
    others = [model.double(), model[:1], model[..., 0], model.clone().requires_grad_(), model.to("meta")]
    others += [model.as_strided(model.shape, strides) for strides in ((1, 2, 1), (3, 1, 5))]
    with torch.set_grad_enabled(has_gradients):
        for other in others:
            assert [bool(eval(source, names, {"t": t})) for t in (model, model.clone(), other)] == [False, False, True]
        assert names["c"].fits(model)


@pytest.mark.parametrize(("writes", "is_shared"), [(1, False), (2, False), (9, False), (1, True), (9, True)])
def test_writes_are_counted_as_in_eager_code(torch, device, writes, is_shared):
    def make():
        whole = torch.zeros(8, device=str(device))
        first, second = (whole[:4], whole[4:]) if is_shared else (whole[:4].clone(), whole[4:].clone())

        def step():
            for _ in range(writes):
                first.add_(second.cos())
            second.add_(first.sin().mul(0.5))

        return step, lambda step, _: (step(), first._version, second._version, whole._version), (first, second)

    assert has_graphs(twins(make, 20, last=10))


def test_inputs_that_move_and_come_back(torch, device):
    def make():
        memory = torch.arange(64.0, device=str(device)).sin()

        def step(read, written):
            written.add_(read.cos().sum().tanh())
            return read.sum()

        def call(step, number):
            read, written = ((0, 32), (0, 48), (1, 32), (0, 32), (16, 32))[number // 16]
            return step(memory[read : read + 8], memory[written : written + 8])

        return step, call, memory

    (segment,) = segments_of(twins(make, 80))
    assert segment.share > 0.6


def test_results_of_several_dtypes_are_copies(torch, device):
    def make():
        state = torch.arange(4.0, device=str(device))

        def step():
            state.add_(0.75)
            return state.sin(), state.sin() > 0, state.cos(), state.long(), state.cos().long(), state * 1j, state * 2j

        return step, lambda step, _: step(), state

    assert has_graphs(twins(make, 20, last=10))


def with_a_late_change(device, change):
    class Changed(Learner):
        def call(self, step, number):
            if number >= LATE:
                change(self.net[0].weight, number - LATE)
            return super().call(step, number)

    return lambda: Changed(device)


def transpose_gradient(weight, since):
    weight.grad = weight.grad.t().contiguous().t() if since in (0, 5, 6) else weight.grad


def drop_gradient(weight, since):
    weight.grad = None if since % 3 == 0 else weight.grad


@pytest.mark.parametrize("change", [transpose_gradient, drop_gradient])
def test_a_gradient_that_the_caller_changes_late(torch, device, change):
    assert_in_graphs(steps(Learner.update, 70, with_a_late_change(device, change), last=10))


def test_leaves_take_turns_in_having_a_gradient_already(torch, device):
    class Clearing(Learner):
        def call(self, step, number):
            for weight in list(self.net.parameters())[number // 3 % 3 :: 3]:
                weight.grad = None
            return super().call(step, number), [weight.grad for weight in self.net.parameters()]

    def body(learner, batch):
        learner.net(batch).square().mean().backward()

    assert_in_graphs(steps(body, 40, lambda: Clearing(device)))


def test_a_gradient_that_the_step_clears_stays_cleared(torch, device):
    def body(learner, batch):
        loss = learner.update(batch)
        learner.net[2].weight.grad = None
        return loss

    assert_in_graphs(steps(body, 40, lambda: Learner(device)))


@pytest.mark.parametrize("retains", [False, True])
def test_only_what_a_backward_pass_retains_is_tracked(torch, device, retains):
    def body(learner, batch):
        loss = learner.net(batch).square().mean()
        loss.backward(retain_graph=retains)
        with torch.no_grad():
            learner.net[2].weight.mul_(0.99)
        return loss

    class Again(Learner):
        def call(self, step, number):
            loss = super().call(step, number)
            with pytest.raises(RuntimeError, match="modified by an inplace" if retains else "a second time"):
                loss.backward()
            self.optimiser.zero_grad()
            return loss.item()

    records = records_of(assert_in_graphs(steps(body, 40, lambda: Again(device))))
    assert {bool(record.lasting_places) for record in records if record.places} == {retains}


@pytest.fixture
def copied(monkeypatch):
    """Lists how many tensors each quick copy has had."""
    seen, copies_of = [], Copier.copies_of
    monkeypatch.setattr(Copier, "copies_of", lambda self, each: (seen.append(len(each)), copies_of(self, each))[1])
    return seen


@pytest.mark.parametrize("detaches", [True, False])
def test_gradients_are_copied_together(torch, device, copied, detaches, tier_1):
    def body(learner, batch):
        learner.optimiser.zero_grad()
        (loss := learner.net(batch).square().mean()).backward()
        learner.optimiser.step()
        return loss.detach() if detaches else loss

    assert_in_graphs(steps(body, 30, lambda: Learner(device)))
    assert copied[-10:] == [6 + detaches] * 10


RESULTS = {
    "transposed": (lambda state: (state.t().sin(), state[:1].t().cos()), True),
    "expanded": (lambda state: (state.sin(), state.sum().expand(2)), False),
    "overlapping": (lambda state: (state.sin().as_strided((2, 3), (1, 1)),), False),
    "sharing memory": (lambda state: ((made := state.sin()), made.view(-1)), False),
}


@pytest.mark.parametrize("name", RESULTS)
def test_copies_keep_layouts_and_shared_memory(torch, device, copied, name):
    results_of, is_quick = RESULTS[name]

    def make():
        state = torch.arange(6.0, device=str(device)).view(2, 3)

        def call(step, _):
            results = step()
            facts = [(item.stride(), item.untyped_storage().nbytes()) for item in results]
            return results, facts, len({item.data_ptr() for item in results})

        return lambda: results_of(state.add_(0.5).mul_(0.9).add_(0.25).sin_()), call, state

    assert has_graphs(twins(make, 20, last=10))
    assert bool(copied) is is_quick


def test_a_group_is_forgotten_with_its_graph(torch, device):
    state, before = torch.zeros(4, device=str(device)), set(results._groups)
    step = graphcap.captured(lambda: state.add_(1).sin().cos().tanh())
    for _ in range(12):
        step()
    assert len(results._groups.keys() - before) == 1
    graphcap.invalidate(step)
    gc.collect()
    assert results._groups.keys() <= before
