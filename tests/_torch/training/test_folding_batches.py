"""A loop over a sequence of batches is one body, whatever holds them."""

import collections
import types
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from folding_support import PASSES, assert_folded, folded, is_folded, learn, run
from support import paths_of
from training_support import Learner, learners

import graphcap

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.usefixtures("torch")
Pair = collections.namedtuple("Pair", "inputs scale")


def rows_of(batch, count=3 * PASSES):
    return (batch.repeat(count, 1)[:count] + torch.arange(count, device=batch.device)[:, None] / 9).sin()


def yielded(batches):
    for batch in batches:  # noqa: UP028
        yield batch


def delegated(batches):
    yield from batches


MADE_IN_THE_STEP = {
    "yield from": lambda rows: delegated(rows.split(3)),
    "split": lambda rows: rows.split(3),
    "a shorter last batch": lambda rows: rows.split(5),
    "chunk": lambda rows: torch.chunk(rows, PASSES),
    "rows": lambda rows: rows.view(PASSES, 3, 4),
    "unbind": lambda rows: rows.view(PASSES, 3, 4).unbind(),
    "a list": lambda rows: [rows[start : start + 3] for start in range(0, len(rows), 3)],
    "a generator over split": lambda rows: yielded(rows.split(3)),
    "a generator over a list": lambda rows: yielded([rows[start : start + 3] * 2 for start in range(PASSES)]),
}


@pytest.mark.parametrize("batches", MADE_IN_THE_STEP)
def test_batches_that_the_step_makes(device, batches):
    def body(learner, batch):
        for part in MADE_IN_THE_STEP[batches](rows_of(batch)):
            loss = learn(learner, part)
        return loss.detach(), part

    folded(body, device)


def by_permutation(learner, batch):
    rows, losses = rows_of(batch, 14), []
    for _ in range(4):
        for indices in torch.randperm(len(rows), device=rows.device).split(3):
            losses.append(learn(learner, rows[indices]).item())
    return losses


def split_once(learner, batch):
    parts, total = rows_of(batch, 12).split(3), 0
    for _ in range(4):
        for part in parts:
            total += learn(learner, part).item()
    return total / len(parts), parts


def zipped(learner, batch):
    rows = rows_of(batch)
    for part, scale in zip(rows.split(3), rows.cos().view(PASSES, 3, 4), strict=True):
        learn(learner, part * scale)


def numbered(learner, batch):
    rows = rows_of(batch, 12)
    for _ in range(4):
        for number, (part, other) in enumerate(zip(rows.split(3), rows.cos().split(3), strict=False), start=1):
            print(number, learn(learner, part + other).item())


def numbered_from_a_generator(learner, batch):
    for number, part in enumerate(yielded(rows_of(batch).split(3))):
        print(number, learn(learner, part).item())


def own_dicts(learner, batch):
    batches = [{"inputs": batch * number, "name": "a"} for number in range(4)]
    for _ in range(4):
        for part in batches:
            learn(learner, part["inputs"])
    return part is not None, batches


def in_a_comprehension(learner, batch):
    return [learn(learner, part).item() for part in rows_of(batch).split(3)]


def from_an_expression(learner, batch):
    rows = rows_of(batch)
    for part in (rows[indices] for indices in torch.randperm(len(rows), device=rows.device).split(3)):
        learn(learner, part)


def by_arrays(learner, batch):
    rows = rows_of(batch)
    for indices in np.array_split(np.random.permutation(len(rows)), PASSES):
        learn(learner, rows[indices])


def around_a_range(learner, batch):
    for part in rows_of(batch, 15).split(3):
        for _ in range(4):
            learn(learner, part)


def writing_to_its_batches(learner, batch):
    for part in (rows := rows_of(batch)).split(3):
        learn(learner, part)
        part.mul_(2)
    return rows


@pytest.mark.parametrize(
    "body",
    [
        by_permutation,
        split_once,
        zipped,
        numbered,
        numbered_from_a_generator,
        own_dicts,
        in_a_comprehension,
        from_an_expression,
        around_a_range,
        by_arrays,
        writing_to_its_batches,
    ],
)
def test_other_loops(device, body):
    folded(body, device)


FORMS = {
    "tensors": (lambda rows: rows, lambda batch: batch),
    "tuples": (lambda rows: (rows, rows.cos()), lambda batch: batch[0] * batch[1]),
    "named tuples": (lambda rows: Pair(rows, 2), lambda batch: batch.inputs * batch.scale),
    "dicts": (lambda rows: {"input": rows, "other": rows.cos()}, lambda batch: torch.mul(**batch)),
    "nests": (lambda rows: {"both": [rows, rows.cos()]}, lambda batch: sum(batch["both"])),
}


def given(body, device, form=FORMS["tensors"][0], count=lambda number: 3 * PASSES, calls=18, as_a=list, **options):
    """``body(learner, batches)`` gets new batches in each call. They are compared afterwards, too."""

    class Loader(Learner):
        def call(self, step, number):
            self.batches = as_a([form(rows.clone()) for rows in rows_of(self.batch(number), count(number)).split(3)])
            result = step(self.batches)
            return result, self.batches, [batch is getattr(self, "kept", None) for batch in self.batches]

    def make():
        learner = Loader(device, "SGD", lr=0.01)
        return learner, lambda batches: body(learner, batches)

    return learners(make, calls, **{"last": 5} | options)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("is_an_attribute", [False, True])
def test_older_batches(device, form, is_an_attribute):
    def body(learner, batches):
        for batch in learner.batches if is_an_attribute else batches:
            learn(learner, FORMS[form][1](batch))
            learner.kept = batch

    assert_folded(given(body, device, FORMS[form][0], as_a=tuple if is_an_attribute else list))


@pytest.mark.parametrize("form", ["tensors", "dicts"])
def test_one_plan_serves_any_number_of_batches(device, form):
    def body(learner, batches):
        losses = []
        for _ in range(2):
            for batch in batches:
                losses.append(learn(learner, FORMS[form][1](batch)).detach())
        return torch.stack(losses).mean()

    stage = assert_folded(given(body, device, FORMS[form][0], lambda number: 18 + 3 * number + 2 * (number % 2), 24))
    assert graphcap.stats(stage).captures <= 12


@pytest.mark.parametrize("form", ["tensors", "tuples", "dicts"])
@pytest.mark.parametrize("way_out", ["break", "raise"])
def test_a_late_pass_leaves_the_loop(device, form, way_out):
    def body(learner, batches):
        for number, batch in enumerate(batches):
            learner.kept, inputs = batch, FORMS[form][1](batch)
            learn(learner, inputs)
            if number == PASSES + 1:
                if way_out == "raise":
                    raise ValueError(inputs.sum().item())
                break
        return inputs, number

    count = lambda number: 3 * PASSES + 9 * (number in (12, 15))  # noqa: E731
    assert_folded(given(body, device, FORMS[form][0], count, calls=22))


def test_a_batch_of_another_sort_ends_no_call(device):
    class Wrapped:
        def __init__(self, rows):
            self.rows = rows

        def __repr__(self):
            return "wrapped"

    made = collections.Counter()

    def form(rows):
        made["batches"] += 1
        return Wrapped(rows) if made["batches"] % (24 * PASSES) == 10 * PASSES + 7 else rows

    def body(learner, batches):
        return [learn(learner, getattr(batch, "rows", batch)).item() for batch in batches]

    given(body, device, form, calls=24)


@pytest.mark.parametrize("body", [by_permutation, own_dicts, numbered])
def test_verify_agrees(device, body):
    assert_folded(run(body, device, verifies_from=14))


def test_the_trace_does_not_grow_with_the_batches(device):
    def sizes(count):
        def body(learner, batch):
            for part in rows_of(batch, count).split(2):
                learn(learner, part)

        stage = folded(body, device, calls=10, last=3)
        return graphcap.stats(stage).captures, [len(path.span) for path in paths_of(stage)]

    assert sizes(20) == sizes(200)


def changes_a_batch(learner, batches):
    for batch in batches:
        batch["input"] = batch["input"] * 2
        learn(learner, batch["input"])


def changes_a_later_batch(learner, batches):
    batches[-1]["input"] = batches[-1]["other"]
    for batch in batches:
        learn(learner, batch["input"])


def changes_a_batch_for_a_while(learner, batches):
    for batch in batches:
        old, batch["input"] = batch["input"], batch["other"]
        learn(learner, batches[3]["input"] + batch["input"])
        batch["input"] = old


def changes_the_list(learner, batches):
    for number, batch in enumerate(batches):
        learn(learner, batch["input"])
        if number == 5:
            batches.pop()


def asks_for_identity(learner, batches):
    for batch in batches:
        learn(learner, batch["input"] * (2 if batch is batches[-2] else 1))


@pytest.mark.parametrize(
    "body", [changes_a_batch, changes_a_batch_for_a_while, changes_a_later_batch, changes_the_list, asks_for_identity]
)
def test_batches_that_are_more_than_read_leave_the_loop_unrolled(device, body):
    assert not is_folded(given(body, device, FORMS["dicts"][0], calls=14))


def in_each_pass(learner, batches):
    for batch in batches:
        learner.latest["input"] = batch["other"] * 2
        learn(learner, batch["input"])


def in_one_pass(learner, batches):
    for number, batch in enumerate(batches):
        if number == 5:
            learner.latest.update(input=batch["other"] * 2)
        learn(learner, batch["input"])


def after_the_loop(learner, batches):
    for batch in batches:
        learn(learner, batch["input"])
    learner.latest["input"] = batch["other"] * 2
    return batch["input"] + 1


def as_an_attribute(learner, batches):
    for batch in batches:
        learner.record.input = batch["other"] * 2
        learn(learner, batch["input"])


@pytest.mark.parametrize(
    ("body", "at"), [(in_each_pass, 0), (in_one_pass, 5), (after_the_loop, -1), (as_an_attribute, 0)]
)
def test_a_late_batch_is_a_dict_that_the_step_writes_after_taking_it(device, body, at):
    class Loader(Learner):
        def call(self, step, number):
            batches = [FORMS["dicts"][0](rows.clone()) for rows in rows_of(self.batch(number)).split(3)]
            self.latest, self.record = dict(batches[1]), types.SimpleNamespace(**batches[1])
            if number == 16:
                batches[at] = vars(self.record) if body is as_an_attribute else self.latest
            if number == 16 and step is not self.step:
                assert_folded(step)
            return step(batches), self.latest, self.record

    def make():
        learner = Loader(device, "SGD", lr=0.01)
        learner.step = lambda batches: body(learner, batches)
        return learner, learner.step

    learners(make, 17, last=5, bodies=1)


def is_the_last(learner, batches):
    for batch in batches:
        learn(learner, batch * (2 if batch is batches[-1] else 1))


def is_one_of_its_own(learner, batches):
    doubled = [batch * 2 for batch in batches]
    chosen = doubled[5]
    for batch in doubled:
        learn(learner, batch * (2 if batch is chosen else 1))


def is_a_key(learner, batches):
    doubled = [batch * 2 for batch in batches]
    weights = {doubled[5]: 2}
    for batch in doubled:
        learn(learner, batch * weights.get(batch, 1))


@pytest.mark.parametrize("body", [is_the_last, is_one_of_its_own, is_a_key])
def test_a_loop_that_asks_which_tensor_a_batch_is_stays_unrolled(device, body):
    assert not is_folded(given(body, device, calls=14))


def test_attention_may_ask_whether_its_operands_are_one_tensor(device):
    def body(learner, batches):
        for batch in batches:
            query, key = batch.sin(), batch.cos().t().t()
            learn(learner, query if query is key or batch is not batch.contiguous() else query * key)

    assert_folded(given(body, device))


def test_a_batch_is_asked_where_it_lies(device):
    def body(learner, batch):
        for part in rows_of(batch).split(3):
            print(part.storage_offset(), part[1:].storage_offset())
            learn(learner, part)

    folded(body, device)


def test_batches_that_are_aligned_in_several_ways_all_have_graphs(torch, device):
    def body(learner, batch):
        rows = torch.cat([batch * scale for scale in range(1, 7)])
        for places in torch.randperm(len(rows), device=rows.device).split(3):
            learn(learner, rows[places])

    assert graphcap.stats(run(body, device)).in_graphs > 0.9


def test_a_batch_is_compared_with_none_beside_another_thread(torch, device):
    """With other threads alive, a rerun takes no instruction for routine."""
    with ThreadPoolExecutor(1) as pool:
        pool.submit(bool).result()
        folded(own_dicts, device)
