"""Objects that are the same in one call may be two in the next, and a rerun finishes its call either way."""

import itertools
import random
from types import SimpleNamespace

import numpy as np
import pytest
import warp as wp
from support import add_array, bump, full, paths_of, repeat, twins, value, zeros

import graphcap


@wp.kernel
def keep_number(ints: wp.array(dtype=int), whole: int, floats: wp.array(dtype=float), real: float):
    ints[0] = whole
    floats[0] = real


def on(state, body, calls=80, **options):
    def make():
        s = state()
        return lambda: body(s), lambda step, number: step(), {k: v for k, v in vars(s).items() if k != "ring"}

    return twins(make, calls, **options)


def two_arrays():
    return SimpleNamespace(old=zeros(), new=full(3), total=zeros())


def test_swapped_arrays_that_only_torch_uses(device, torch):
    def body(s):
        wp.to_torch(s.new).copy_(wp.to_torch(s.old) + 1)
        s.old, s.new = s.new, s.old
        return wp.to_torch(s.old).item()

    on(two_arrays, body)


def test_swapped_arrays_that_only_a_later_path_uses(device):
    def body(s):
        s.old, s.new = s.new, s.old
        if random.random() < 0.3:
            bump(s.old)

    on(two_arrays, body)


def test_a_result_that_the_step_meets_again_by_a_path(device, torch):
    def state():
        return SimpleNamespace(w=torch.ones(2, device=device.alias, requires_grad=True), before=None)

    def body(s):
        (s.w * torch.rand_like(s.w)).sum().backward()
        now = s.w.grad
        growth = None if s.before is None else (now - s.before).sum().item()
        s.before = now
        if random.random() < 0.3:
            s.w.grad = None
        return growth

    on(state, body, bodies=1)


@pytest.mark.parametrize("reads_first", [False, True])
def test_an_iterator_gives_tensors_that_the_step_also_names(device, torch, reads_first):
    def state():
        items = [torch.full((2,), float(number), device=device.alias) for number in range(3)]
        return SimpleNamespace(items=items, ring=itertools.cycle(tuple(items)))

    def body(s):
        first = s.items[0] if reads_first else None
        taken = next(s.ring)
        taken += (s.items[0] if first is None else first) + s.items[1]
        taken.clamp_(-9, 9).sub_(4)
        return taken.sum().item() if random.random() < 0.2 else None

    on(state, body, bodies=3)


def test_a_rerun_that_strays_finishes_its_call(device):
    def state():
        rows = [*np.eye(3, dtype=np.float32)]
        return SimpleNamespace(x=zeros(), rows=rows, ring=itertools.cycle(tuple(rows)))

    def body(s):
        taken = next(s.ring)
        bump(s.x, float(taken is s.rows[2]) + s.rows[2].shape[0])
        return value(s.x)

    on(state, body, 12, last=10, bodies=6)


def test_work_in_place_on_large_tensors_in_a_loop(device, torch):
    def body(s):
        x = s.start + 0
        while x[0] > random.random() * 8:
            x /= 2
            x = x.abs()
        return x[:2]

    stage = on(lambda: SimpleNamespace(start=torch.full((2048,), 16.0, device=device.alias)), body, bodies=1)
    assert any(path.drops for path in paths_of(stage))


def test_a_conversion_that_does_nothing_before_a_late_branch(device, torch):
    def body(s):
        s.count += 1
        doubled = s.start * 2
        doubled.sum().item()
        x = (doubled[1:].float().contiguous() + s.count).sin().cos() * 2
        return x + 1 if s.count.item() == 40 else x

    def state():
        return SimpleNamespace(start=torch.ones(8, device=device.alias), count=torch.zeros((), device=device.alias))

    on(state, body)


@pytest.mark.parametrize("bits", [31, 32, 33, 64, 70])
def test_numbers_beyond_their_parameters_types(device, bits):
    def body(s):
        wp.launch(keep_number, 1, [s.ints, random.getrandbits(bits), s.floats, 10.0 ** random.randrange(30, 50)])

    stage = on(lambda: SimpleNamespace(ints=wp.zeros(1, dtype=int), floats=zeros()), body)
    assert graphcap.stats(stage).captures == 1


@pytest.mark.parametrize("is_early", [False, True])
def test_a_string_that_is_sometimes_empty(device, is_early):
    def body(s):
        s.n += 1
        bar = "=" * (s.n % 4 if is_early else random.randrange(4))
        print(f"[{bar}]" + bar)
        if random.random() < 0.1:
            wp.launch(add_array, 1, [s.x, full(len(bar))])

    on(lambda: SimpleNamespace(x=zeros(), n=0), body, 200, bodies=2)


def test_a_store_that_drops_an_object_with_a_finalizer(device):
    s, x = SimpleNamespace(held=None), zeros()

    class Handle:
        def __del__(self):
            bump(x)

    @graphcap.captured
    def step():
        s.held = None
        return value(x)

    assert (repeat(step, 5), graphcap.stats(step).replays) == ([0] * 5, 3)
    s.held = Handle()
    assert step() == 1


def test_a_list_that_a_generator_comes_to_share(device):
    def sizes_of(items):
        while True:
            yield len(items)

    s, x, sizes = SimpleNamespace(items=[]), zeros(), sizes_of(shared := [])
    step = graphcap.captured(lambda: (bump(x), s.items.append(0), next(sizes))[2])
    assert (repeat(step, 5), graphcap.stats(step).replays) == ([0] * 5, 3)
    s.items = shared
    assert step() == 1


def test_one_object_and_two_do_not_join(device):
    def state():
        first, second = np.zeros(1), np.ones(1)
        return SimpleNamespace(x=zeros(), last=first, ring=itertools.cycle([first] * 6 + [second, first, second]))

    def body(s):
        now = next(s.ring)
        s.last.sum()
        if random.random() < 0.3:
            bump(s.x)
        change, s.last = now - s.last, now
        return change

    on(state, body, 120, bodies=1)


def test_a_side_exit_keeps_one_object_where_the_plan_had_two(device, torch):
    def state():
        weights = [torch.ones(2, device=device.alias, requires_grad=True) for _ in range(2)]
        return SimpleNamespace(calls=zeros(), first=weights[0], ring=iter([weights[1]] * 12 + weights * 20))

    def body(s):
        bump(s.calls)
        loss, taken = (s.first * 2).sum(), next(s.ring)
        loss = loss + (taken * (3 if value(s.calls) < 13 else 4)).sum()
        loss.backward()
        return taken is s.first, taken.grad.clone()

    on(state, body, 12 + 2, last=10, bodies=2)
