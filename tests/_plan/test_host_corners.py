"""Corners of host work: results that change size, alias or are edited, and variables that meet C code."""

import contextlib
import inspect
import io
import itertools
import random
from types import SimpleNamespace

import numpy as np
import pytest
import warp as wp
from support import add_array, bump, run_python, twins, zeros

import graphcap

pytestmark = [pytest.mark.usefixtures("device"), pytest.mark.filterwarnings("ignore::graphcap.errors.GraphcapWarning")]


def same(body, setup=lambda s: None, before=lambda s, number: None, bodies=20):
    """It may follow. ``s.rare`` reads back as 1 on three late calls. Names in ``_`` are not compared."""

    def make():
        s = SimpleNamespace(x=zeros(4), y=zeros(4), z=zeros(), rare=zeros(), _=Hidden())
        setup(s)

        def call(step, number):
            s.rare.fill_(float(number in (25, 33, 50)))
            before(s, number)
            return step()

        def step():
            bump(s.z)
            return body(s)

        return step, call, s

    counts = graphcap.stats(twins(make, bodies=bodies))
    assert counts.replays + counts.follows >= 20, counts


class Hidden:
    def __repr__(self):
        return "hidden"


def drawing(make_iterator):
    return lambda s: setattr(s._, "it", make_iterator(s))


def chain(x):
    return ((x * 2 + 1).sin() - x).square()


def rare_branch(s):
    if s.rare.numpy()[0] > 0:
        bump(s.y)


# Warp arrays that host calls make


def test_launch_over_an_uploaded_array_of_any_size(tmp_path):
    run_python(
        tmp_path,
        """
        import numpy as np, warp as wp, graphcap
        @wp.kernel
        def add(x: wp.array(dtype=float), y: wp.array(dtype=float)):
            x[wp.tid()] += y[wp.tid()]
        wp.set_device("cpu"); np.random.seed(2)
        x = wp.zeros(4)
        @graphcap.captured
        def step():
            ids = wp.array(np.flatnonzero(np.random.rand(4) < 0.6), dtype=float)
            wp.launch(add, ids.shape[0], [x, ids])
        for _ in range(200):
            step()
        assert graphcap.stats(step).replays > 150
        """,
    )


def test_size_of_an_uploaded_array():
    same(lambda s: wp.array(np.flatnonzero(np.random.rand(4) < 0.6), dtype=float).size)


def test_shape_of_zeros_of_any_size_after_a_side_exit():
    def body(s):
        a = wp.zeros(random.randint(1, 3))
        rare_branch(s)
        return a.shape[0]

    same(body)


# Lists that host calls return


def test_sorting_a_tolist():
    def body(s):
        values = np.random.rand(3).tolist()
        values.sort()
        return values

    same(body)


def test_set_of_a_tolist():
    same(lambda s: len(set(np.random.randint(0, 2, 3).tolist())))


def test_count_in_a_tolist():
    same(lambda s: np.random.randint(0, 2, 3).tolist().count(1))


def test_remove_from_a_tolist():
    def body(s):
        ids = np.random.randint(0, 2, 3).tolist()
        if 1 in ids:
            ids.remove(1)
        return ids

    same(body)


def test_repr_of_a_tolist():
    same(lambda s: print(f"{np.random.rand(3).tolist()!r}"))


def test_editing_a_row_of_a_tolist():
    def body(s):
        rows = np.random.rand(2, 2).tolist()
        rows[0][0] = 1.0
        return rows

    same(body)


def test_editing_an_older_list_that_an_iterator_gives():
    def setup(s):
        s.slots = [[0.0], [5.0], [7.0]]
        s._.it = itertools.cycle(s.slots)

    def body(s):
        next(s._.it)[0] += 1.0

    same(body, setup)


def test_a_generator_that_reuses_its_list():
    def positions():
        position = [0.0]
        while True:
            position[0] += 1.0
            yield position

    def body(s):
        first = next(s._.it)
        first.append(1.0)
        first.pop()
        second = next(s._.it)[0]
        rare_branch(s)
        return second

    same(body, drawing(lambda s: positions()))


def test_slice_of_a_list_assigned_from_an_array():
    def body(s):
        position = [0.0, 0.0, 0.0]
        position[:2] = np.random.rand(2)
        return position

    same(body)


def test_slice_of_a_list_assigned_from_a_tolist():
    def body(s):
        position = [0.0, 0.0]
        position[:] = np.random.rand(2).tolist()
        return position

    same(body)


# Variables that reach C code unpinned


def test_argmax_by_getitem():
    def body(s):
        scores = [random.random(), random.random()]
        return max(range(2), key=scores.__getitem__)

    same(body)


def test_sum_of_map_of_get():
    def body(s):
        terms = {"a": random.random(), "b": random.random()}
        return sum(map(terms.get, "ab"))

    same(body)


def test_set_display():
    same(lambda s: len({*[random.randint(0, 1), random.randint(0, 1)]}))


def test_keys_from_an_array():
    same(lambda s: len(dict(zip(np.random.randint(0, 2, 2), "ab", strict=True))))


def test_a_call_that_gives_its_argument_back_for_some_sizes(torch):
    def body(s):
        rows = torch.rand(4, 2)[torch.rand(4) < 0.5].t()
        packed = rows.contiguous()
        rare_branch(s)
        return packed is rows, packed

    same(body)


def test_set_update():
    def body(s):
        seen = set()
        seen.update([random.randint(0, 1), random.randint(0, 1)])
        return len(seen)

    same(body)


def test_dict_update_with_pairs():
    def body(s):
        table = {}
        table.update([(random.randint(0, 1), 1), (0, 2)])
        return table

    same(body)


def test_hasattr_with_a_computed_name():
    same(lambda s: hasattr(s, "x" * random.randint(1, 2)))


# Iterators


def test_a_generator_that_reads_a_view_of_an_array():
    def sensor(view):
        while True:
            yield float(view[0])

    same(lambda s: (bump(s.x), next(s._.it)), drawing(lambda s: sensor(s.x.numpy())))


def test_a_generator_that_reads_a_tensor(torch):
    def frames(view):
        while True:
            yield view.clone()

    same(lambda s: (bump(s.x), next(s._.it)), drawing(lambda s: frames(wp.to_torch(s.x))))


def test_a_generator_that_refills_a_buffer():
    def loader(view):
        while True:
            view[:] = random.random()
            yield 1

    same(lambda s: (wp.launch(add_array, 4, [s.x, s.y]), next(s._.it)), drawing(lambda s: loader(s.y.numpy())))


def test_a_generator_that_now_and_then_gives_a_dict():
    def events():
        for k in itertools.count(1):
            info = {"reset": k} if k % 20 == 0 else None
            yield info

    same(lambda s: next(s._.it), drawing(lambda s: events()))


def test_a_list_of_commands_that_is_fed_between_calls():
    def setup(s):
        s._.queue = []
        s._.it = iter(s._.queue)

    same(lambda s: next(s._.it, None), setup, lambda s, n: s._.queue.append({"go": n} if n == 20 else 1.0))


def test_a_generator_that_gains_a_local_dict():
    def schedule():
        for _ in range(20):
            yield 1.0
        config = {"rate": 2.0}
        for k in range(100):
            yield config["rate"] + k

    same(lambda s: (bump(s.x, next(s._.it)), rare_branch(s)), drawing(lambda s: schedule()))


def test_loop_over_an_older_array_that_the_loop_writes():
    def body(s):
        i = 0
        for value in s.a:
            if i < 2:
                s.a[i + 1] = value + 1.0
            i = i + 1
        s.a[0] += 1 + random.random()

    same(body, lambda s: setattr(s, "a", np.ones(3)))


def test_loop_over_a_view_that_kernels_write():
    def body(s):
        seen = []
        for value in s.view:
            bump(s.x)
            seen.append(value)
        return seen

    same(body, lambda s: setattr(s, "view", s.x.numpy()))


# Output


def test_print_under_redirect_stdout():
    def body(s):
        with contextlib.redirect_stdout(s._.file):
            print("quiet")

    same(body, lambda s: setattr(s._, "file", io.StringIO()))


# Folded loops


def test_count_of_a_folded_loop_as_a_key():
    def body(s):
        tries = 0
        while random.random() < 0.7:
            tries += 1
        return {0: "at once", 1: "soon"}.get(tries)

    same(body)


# Tensors whose dtype, size or aliasing varies


def test_dtype_of_a_tensor_from_an_iterator(torch):
    batches = drawing(lambda s: itertools.cycle([torch.ones(4), torch.ones(4), torch.ones(4, dtype=torch.float64)]))

    def body(s):
        batch = next(s._.it)
        return chain(batch), batch.dtype

    same(body, batches)


def test_dtype_of_a_tensor_of_a_list_that_may_be_empty(torch):
    same(lambda s: torch.tensor((torch.rand(4) < 0.5).nonzero().flatten().tolist()).dtype)


def test_tensor_split_by_a_tensor(torch):
    same(lambda s: (random.random(), len(torch.arange(5.0).tensor_split(torch.randint(0, 5, (1,)))[0])))


def test_reshape_that_is_a_view_for_some_sizes(torch):
    def body(s):
        mask = torch.rand(4) < 0.5
        rows = torch.rand(4, 2)[mask].t()
        flat = rows.reshape(-1)
        flat.add_(1)
        return chain(rows), flat

    same(body)


# Older NumPy arrays


def test_a_numpy_call_that_gives_its_argument_back_only_sometimes():
    def before(s, number):
        s.a = np.ones(2) if number > 20 else np.ones(4)[::2]

    same(lambda s: (random.random(), np.ascontiguousarray(s.a) is s.a), before=before)


def test_an_older_array_that_becomes_one_of_objects():
    def before(s, number):
        s.a = np.array([None, 1]) if number % 15 == 14 else np.ones(2)

    same(lambda s: (random.random(), s.a[0], rare_branch(s)), before=before)


# Built-ins that variables pass through


ORDINARY = {
    "sum_of_a_generator": lambda s: sum(random.random() for _ in range(3)),
    "join_of_a_generator": lambda s: ",".join(f"{random.random():.2f}" for _ in range(2)),
    "enumerate_an_array": lambda s: list(enumerate(np.random.rand(2))),
    "zip_with_an_array": lambda s: [f"{name}: {number}" for name, number in zip("ab", np.random.rand(2), strict=True)],
    "choice": lambda s: random.choice([1, 2, 3]),
    "any_and_max": lambda s: (any(random.random() > 0.8 for _ in range(2)), max(random.random() for _ in range(3))),
    "unpacked_array": lambda s: wp.vec3(*np.random.rand(3))[1],
    "numpy_shuffle": lambda s: np.random.shuffle(np.arange(4)),
}


@pytest.mark.parametrize("name", ORDINARY)
def test_replays(name):
    same(ORDINARY[name], bodies=2)


def test_a_variable_passes_through_the_binding_of_a_signature():
    signature = inspect.signature(bump)

    def body(s):
        bound = signature.bind(s.x, random.random())
        bound.apply_defaults()
        bump(**bound.arguments)
        return dict([(random.randrange(2), 1)])

    same(body, bodies=0)


CONSUMERS = {
    "sum": sum,
    "sorted": sorted,
    "list": list,
    "its class": lambda items: isinstance(items, map),
    "a list of sums": lambda items: list(itertools.accumulate(items)),
    "a loop over texts": lambda items: [pair for pair in zip(map(str, items), "ab", strict=True)],
    "a set": lambda items: ((made := {1.0}).update(items), len(made)),
    "keys": lambda items: 1.0 in dict((item, 0) for item in items),
}


@pytest.mark.parametrize("consume", CONSUMERS.values(), ids=CONSUMERS)
def test_a_map_over_tensors_is_right_whatever_consumes_it(torch, consume):
    def body(s):
        s.t[0] += 1.0
        return consume(map(lambda part: part.sum().item() % 5, [s.t[:1], s.t[1:]]))

    same(body, lambda s: setattr(s, "t", torch.arange(3.0)))


def test_a_tuple_class_that_only_looks_named():
    class Pair(tuple):
        _make = None

    same(lambda s: tuple(Pair([random.randrange(2), s.rare.numpy().tolist()[0]])), bodies=4)


@pytest.mark.parametrize("name", ["tensor_split", "_reshape_from_tensor"])
def test_sizes_that_torch_reads_from_an_older_tensor(torch, name):
    def setup(s):
        s.sizes, s.all = torch.tensor([2, 12]), torch.arange(24.0)

    def before(s, number):
        s.sizes.copy_(torch.tensor([(2, 12), (3, 8)][number // 10 % 2]))

    same(lambda s: len(getattr(torch, name)(s.all, s.sizes)[0]), setup, before, bodies=0)
