"""A loop over minibatches is one body although its passes append to lists."""

import collections

import numpy as np
import pytest
from folding_support import PASSES, assert_folded, folded, is_folded, learn, run
from support import paths_of

import graphcap

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.usefixtures("torch")


def losses_of(learner, batch, take=lambda loss: loss.item()):
    losses = []
    for number in range(PASSES):
        losses.append(take(learn(learner, batch * number)))
    return losses


def first_and_second(items):
    first, second, *_ = items
    return first, second


def total_of(items):
    total = 0
    for item in items:
        total = total + item
    return total


def extended(items):
    items += [1.0]
    items.extend((2.0, 3.0))
    return items


OF_NUMBERS = {
    "itself": lambda items: (items, items),
    "np.mean": np.mean,
    "np.array": lambda items: np.array(items).std(),
    "sum and len": lambda items: sum(items) / len(items),
    "items": lambda items: (items[-1], items[0], items[-3], min(items)),
    "a slice": lambda items: (np.mean(items[-5:]), items[:2], items[::2]),
    "truth": lambda items: max(items) if items else None,
    "torch.tensor": lambda items: torch.tensor(items).mean(),
    "print": print,
    "unpacking": first_and_second,
    "a loop": total_of,
    "a generator": lambda items: sum(item * item for item in items),
    "enumerate": lambda items: [number * item for number, item in enumerate(items)],
    "copies": lambda items: (list(items), tuple(items), [*items, 0.0]),
    "more items": extended,
    "or": lambda items: items or None,
}
OF_TENSORS = {
    "itself": lambda items: {"losses": items},
    "torch.stack": lambda items: torch.stack(items).mean(),
    "sum and len": lambda items: sum(items) / len(items),
    "items": lambda items: (items[-1] * 2, items[0] + 1, items[2].item()),
    "a slice": lambda items: torch.stack(items[-5:]).sum(),
    "a loop": lambda items: [item.item() for item in items],
    "unpacking": first_and_second,
    "a write": lambda items: (items[1].mul_(2), items),
}


@pytest.mark.parametrize("use", OF_NUMBERS)
def test_a_list_of_numbers(device, use):
    folded(lambda learner, batch: OF_NUMBERS[use](losses_of(learner, batch)), device)


@pytest.mark.parametrize("use", OF_TENSORS)
def test_a_list_of_tensors(device, use):
    folded(lambda learner, batch: OF_TENSORS[use](losses_of(learner, batch, torch.Tensor.detach)), device)


@pytest.mark.parametrize(
    ("take", "use"),
    [
        (lambda loss: loss.detach().cpu().numpy(), np.mean),
        (lambda loss: np.float32(loss.item()), lambda items: (np.mean(items), items)),
        (lambda loss: loss, lambda items: torch.stack(items).mean().item()),
        (lambda loss: (loss.item(), loss.detach()), lambda items: items),
        (lambda loss: (loss.item(), 1.5), lambda items: [np.mean(column) for column in zip(*items, strict=True)]),
        (lambda loss: {"loss": loss.item(), "all": [loss.detach()]}, lambda items: (items[0]["loss"], items)),
    ],
    ids=["arrays", "NumPy's scalars", "differentiable", "pairs", "columns", "dicts"],
)
def test_other_items(device, take, use):
    folded(lambda learner, batch: use(losses_of(learner, batch, take)), device)


def in_a_comprehension(learner, batch):
    return [learn(learner, batch * number).item() for number in range(PASSES)]


def anew_for_each_epoch(learner, batch):
    means, history = [], []
    for epoch in range(6):
        losses = []
        for number in range(4):
            losses.append(learn(learner, batch * (number + epoch)).item())
        means.append(np.mean(losses))
        history.append(losses)
    return means, history, history[-1] is losses


def cleared_for_each_epoch(learner, batch):
    losses = []
    for _ in range(6):
        losses.clear()
        for number in range(4):
            losses.append(learn(learner, batch * number).item())
        print(np.mean(losses))
    return losses


def tensors_for_each_epoch(learner, batch):
    history = []
    for epoch in range(3):
        losses = []
        for number in range(8):
            losses.append(learn(learner, batch * (number + epoch)).detach())
        history.append(losses)
    return torch.stack(history[0]).mul(2).sin().cos().sum()


def counting_epochs(learner, batch):
    losses, means = [], []
    for epoch in range(4):
        for part in (batch * epoch + start for start in range(4)):
            losses.append(learn(learner, part).item())
        learner.epochs += 1
        means.append(np.mean(losses))
    return losses, means, learner.epochs


def in_a_dict(learner, batch):
    metrics = collections.defaultdict(list)
    for number in range(PASSES):
        loss = learn(learner, batch * number)
        metrics["loss"].append(loss.item())
        metrics["number"].append(number)
    return {name: np.mean(values) for name, values in metrics.items()}


def under_several_names(learner, batch):
    learner.kept = losses = []
    add, held = losses.append, {"losses": losses}
    for number in range(PASSES):
        add(learn(learner, batch * number).item())
    return held["losses"] is learner.kept, held


def read_in_each_pass(learner, batch):
    losses = [1.0]
    for _ in range(PASSES):
        losses.append(learn(learner, batch * (losses[-1] + len(losses))).item())
        print(np.mean(losses[-3:]), losses[-1])
    return losses


def now_and_then(learner, batch):
    numbers = []
    for number in range(PASSES):
        learn(learner, batch * number)
        if (batch * number).sum().sin() > 0:
            numbers.append(number)
    return numbers


@pytest.mark.parametrize(
    "body",
    [
        in_a_comprehension,
        anew_for_each_epoch,
        cleared_for_each_epoch,
        tensors_for_each_epoch,
        in_a_dict,
        under_several_names,
        read_in_each_pass,
        now_and_then,
    ],
)
def test_lists_in_other_places(device, body):
    folded(body, device)


def test_the_end_of_an_epoch_does_not_start_the_plan_anew(device):
    stage = folded(counting_epochs, device, most=2)
    assert graphcap.stats(stage).captures == 4


def test_a_tensor_stays_the_object_that_is_in_the_list(device, tier_1):
    def body(learner, batch):
        losses, best = [], None
        for number in range(PASSES):
            losses.append(loss := learn(learner, batch * number).detach())
            if number == 5:
                best = loss
        learner.kept = losses, best, loss

    def check(learner):
        losses, best, last = learner.kept
        return [loss is best for loss in losses], losses[-1] is last

    folded(body, device, check=check, bodies=1, most=8)


@pytest.mark.parametrize("make", [list, lambda: collections.deque(maxlen=5), lambda: collections.deque(maxlen=50)])
@pytest.mark.parametrize("take", [torch.Tensor.item, torch.Tensor.detach])
def test_an_older_list(device, make, take):
    def body(learner, batch):
        for number in range(PASSES):
            learner.kept.append(take(learn(learner, batch * number)))
            if number > 7 and batch[0, 1] > 0.98:
                break
        return learner.kept[-1]

    folded(body, device, kept=make, check=lambda learner: list(learner.kept), calls=30, bodies=1)


@pytest.mark.parametrize("take", [torch.Tensor.item, torch.Tensor.detach])
@pytest.mark.parametrize("way_out", ["break", "return", "raise", "catch", "fail"])
def test_a_late_pass_leaves_the_loop(device, take, way_out):
    """The first call that does so comes late, so its rerun must get the items of passes that it skips."""

    def body(learner, batch):
        learner.kept = losses = []
        try:
            for number in range(PASSES):
                losses.append(take(learn(learner, batch * number)))
                if way_out == "fail":
                    losses.append(1 / (number - 9 + int(batch[0, 1] < 0.98) / 2))
                elif batch[0, 1] * (number == 9) > 0.98:
                    if way_out == "break":
                        break
                    if way_out == "return":
                        return len(losses)
                    raise KeyError(number) if way_out == "catch" else ValueError(len(losses))
        except KeyError:
            losses.append(None)
        return losses

    folded(body, device, calls=34, last=10, bodies=1, is_quiet_until=14)


@pytest.mark.parametrize("take", [torch.Tensor.item, torch.Tensor.detach])
def test_verify_agrees(device, take):
    def body(learner, batch):
        learner.kept.append(sum(losses := losses_of(learner, batch, take)))
        return losses

    assert_folded(run(body, device, kept=list, verifies_from=12))


def test_the_trace_does_not_grow_with_the_passes(device):
    def sizes(passes):
        def body(learner, batch):
            return np.mean([learn(learner, batch * number).item() for number in range(passes)])

        stats = graphcap.stats(stage := folded(body, device, calls=10, last=3))
        return stats.captures, [len(path.span) for path in paths_of(stage)]

    assert sizes(10) == sizes(70)


def with_an_iterator(learner, batch):
    losses = [0.5]
    for loss in losses:
        if len(losses) < 8:
            losses.append(learn(learner, batch * loss).item())
    return losses


def shares_its_items(learner, batch):
    entry, entries = {"count": 0}, []
    for number in range(8):
        entry["count"] = learn(learner, batch * number).item()
        entries.append(entry)
    return entries, entries[0] is entries[5]


def pops_in_each_pass(learner, batch):
    losses = []
    for number in range(8):
        losses += [learn(learner, batch * number).item(), number]
        losses.pop()
    return losses


def marks_a_tensor(learner, batch):
    losses = losses_of(learner, batch, torch.Tensor.detach)
    losses[2].mark = 3
    return [getattr(loss, "mark", None) for loss in losses]


def keeps_objects(learner, batch):
    return [(learner, learn(learner, batch * number).item()) for number in range(8)][3][1]


def reads_an_older_list(learner, batch):
    learner.kept[:] = [0.0]
    for _ in range(8):
        learner.kept.append(learn(learner, batch + learner.kept[-1]).item())
    learner.kept.clear()


def reads_what_it_has_added(learner, batch):
    for number in range(8):
        learner.kept.append(learn(learner, batch * number).item())
    return learner.kept[-4]


@pytest.mark.parametrize(
    "body",
    [
        with_an_iterator,
        shares_its_items,
        pops_in_each_pass,
        marks_a_tensor,
        keeps_objects,
        reads_an_older_list,
        reads_what_it_has_added,
    ],
)
def test_a_list_that_no_pile_can_stand_for_leaves_the_loop_unrolled(device, body):
    assert not is_folded(run(body, device, kept=list))
