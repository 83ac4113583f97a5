"""Functions, hooks and checkpoints share state with the step, which a replay must neither copy nor write too late."""

import math

import pytest
from support import plain, twins
from training_support import Learner, assert_in_graphs

import graphcap

torch = pytest.importorskip("torch")
pytestmark = [pytest.mark.usefixtures("torch"), pytest.mark.filterwarnings("ignore::graphcap.FallbackWarning")]
checkpoint = pytest.importorskip("torch.utils.checkpoint").checkpoint
SCALE = 1.0


def learn(learner, loss):
    learner.optimiser.zero_grad()
    loss.backward()
    learner.optimiser.step()
    return loss.detach()


def compared(device, body, then=lambda learner, result: result, calls=12, bodies=4):
    """The caller passes what ``body(learner, batch)`` returns to ``then``. By default no replay is expected."""

    def make():
        learner = Learner(device, "SGD", lr=0.1)

        def call(step, number):
            learner.number, learner.log = number, {}
            return plain(then(learner, step(learner.batch(number)))), learner.log, plain(learner.tolist())

        return lambda batch: body(learner, batch), call, ()

    return twins(make, calls, last=4, bodies=bodies)


# Functions that read back


class Logging(torch.autograd.Function):
    @staticmethod
    def forward(ctx, value, log):
        log.append(value.max().item())
        return value * 2

    @staticmethod
    def backward(ctx, gradient):
        return gradient * 2, None


class Scaling(torch.autograd.Function):
    @staticmethod
    def forward(ctx, value):
        return value * (SCALE if value.max().item() > -5 else 1)

    @staticmethod
    def backward(ctx, gradient):
        return gradient * SCALE


def test_a_function_that_reads_back_appends_to_its_argument(device):
    def body(learner, batch):
        log = []
        return learn(learner, Logging.apply(learner.net(batch), log).square().mean()), log

    compared(device, body)


@pytest.mark.parametrize(("forward", "backward"), [(3.0, 1.0), (1.0, 3.0)])
def test_a_function_that_reads_back_reads_a_global_that_the_step_sets(device, forward, backward):
    def body(learner, batch):
        global SCALE
        SCALE = forward
        loss = Scaling.apply(learner.net(batch)).square().mean()
        SCALE = backward
        learn(learner, loss)
        SCALE = 1.0

    compared(device, body)


def fails_to_factorise(large):
    try:
        torch.linalg.cholesky(torch.eye(2, device=large.device) * (1 - 2 * large.any().float()))
    except RuntimeError:
        return True
    return False


def stores_by_a_flag(large):
    flags = [False, False]
    flags[large.any()] = True
    return flags[1]


DECISIONS = {
    "truth": lambda large: large.any(),
    "comparison": lambda large: large.sum() > 0,
    "int": lambda large: int(large.sum()),
    "equal": lambda large: not torch.equal(large, torch.zeros_like(large)),
    "any": lambda large: any(row.any() for row in large),
    "max": lambda large: max(large.sum(), 0),
    "index": lambda large: (False, True)[large.any()],
    "range": lambda large: range(large.sum()),
    "mask": lambda large: len(large[large]),
    "slice": lambda large: len(large[: large.sum()]),
    "where": lambda large: len(torch.where(large)[0]),
    "size": lambda large: len(torch.zeros(large.sum())),
    "size of one item": lambda large: len(torch.zeros(large.sum().view(1))),
    "size by keyword": lambda large: len(torch.linspace(0, 1, steps=large.sum())),
    "Size": lambda large: torch.Size([large.sum()])[0],
    "dimension": lambda large: large.size(large.any().long()) != 6,
    "padding": lambda large: len(torch.nn.functional.pad(large[0], (0, large.sum()))) > 2,
    "resize": lambda large: len(large.clone().resize_(large.sum())),
    "classes": lambda large: torch.nn.functional.one_hot(large.long(), -1).shape[-1] > 1,
    "overload": lambda large: len(torch.ops.aten.nonzero.default(large)),
    "sparse": lambda large: large.float().to_sparse()._nnz(),
    "mask by a method": lambda large: len(large.__getitem__(large)),
    "error": fails_to_factorise,
    "store": stores_by_a_flag,
    "pop": lambda large: [False, True].pop(large.any()),
    "repeated list": lambda large: [0] * large.sum(),
    "sliced text": lambda large: "ab"[: large.sum()],
    "compared lists": lambda large: [large.sum()] != [0],
    "count": lambda large: not [large.sum()].count(0),
    "values": lambda large: any({"flag": large.any()}.values()),
    "map": lambda large: any(map(torch.any, large)),
    "key": lambda large: max([0, 1], key=lambda at: large.sum() * at),
}


@pytest.mark.parametrize("name", DECISIONS)
def test_a_hook_raises_a_flag_for_the_step_on_a_way_that_no_trace_took(device, name):
    def body(learner, batch):
        def hook(gradient):
            if DECISIONS[name](gradient.abs() > 1e3):
                learner.has_overflowed = True

        learner.has_overflowed = False
        learner.optimiser.zero_grad()
        is_spiked = (batch[0, 1] - math.sin(11)).abs() < 1e-4
        (hooked(learner, batch, hook) * (1 + 1e12 * is_spiked)).backward()
        if not learner.has_overflowed:
            learner.optimiser.step()

    assert "needs a tensor's values on the host" in graphcap.stats(compared(device, body)).reason


class Gating(torch.autograd.Function):
    @staticmethod
    def forward(ctx, value):
        return value[value > 0] if value.sum() > 0 else value[value < 0]

    @staticmethod
    def backward(ctx, gradient):
        return gradient.sum().expand(6, 2)


def test_a_closed_function_may_decide_by_a_tensor(device):
    def body(learner, batch):
        return learn(learner, Gating.apply(learner.net(batch)).square().sum())

    compared(device, body, bodies=0)


class Rectifier(torch.autograd.Function):
    @staticmethod
    def forward(ctx, value):
        ctx.save_for_backward(value)
        return abs(sum([value, value])).clamp(max=len(value) * max(value.shape))[:, 1:]

    @staticmethod
    def backward(ctx, gradient):
        (value,) = ctx.saved_tensors
        gradient = gradient.expand(-1, 2).clone()
        gradient[value < 0] = 0
        return gradient


def test_a_function_that_decides_by_shapes_and_fills_by_a_mask_is_in_graphs(device, tier_1):
    def body(learner, batch):
        return learn(learner, Rectifier.apply(learner.net(batch)).square().mean())

    assert_in_graphs(compared(device, body, calls=20, bodies=0))


# Variables that a hook shares


def hooked(learner, batch, hook):
    hidden = learner.net[:2](batch)
    hidden.register_hook(hook)
    return learner.net[2:](hidden).square().mean()


def test_a_rare_branch_binds_a_variable_of_a_hook(device):
    def body(learner, batch):
        scale = 2.0
        loss = hooked(learner, batch, lambda gradient: gradient * scale)
        if (batch[0, 1] - math.sin(11)).abs() < 1e-4:
            scale = -5.0
        return learn(learner, loss)

    compared(device, body)


def test_a_variable_of_a_hook_is_bound_between_two_backward_passes(device):
    def body(learner, batch):
        scale = 2.0
        first = hooked(learner, batch, lambda gradient: gradient * scale)
        second = hooked(learner, batch.cos(), lambda gradient: gradient * scale)
        first.backward()
        scale = -5.0
        return learn(learner, second)

    compared(device, body)


def hooks_with_one_variable():
    scale = 1.0

    def keep(gradient):
        nonlocal scale
        scale = gradient.norm()

    return keep, lambda gradient: gradient * scale


def test_one_hook_binds_a_variable_of_another_in_the_callers_backward_pass(device):
    def body(learner, batch):
        keep, apply = hooks_with_one_variable()
        loss = hooked(learner, batch, apply)
        loss.register_hook(keep)
        return loss * 3

    compared(device, body, learn)


def test_a_rare_branch_calls_a_function_that_binds_a_variable_of_a_hook(device):
    def body(learner, batch):
        keep, apply = hooks_with_one_variable()
        loss = hooked(learner, batch, apply)
        if (batch[0, 1] - math.sin(11)).abs() < 1e-4:
            keep(batch)
        return learn(learner, loss)

    compared(device, body)


def test_the_caller_binds_a_variable_of_a_hook(device):
    def body(learner, batch):
        keep, apply = hooks_with_one_variable()
        return hooked(learner, batch, apply), keep

    compared(device, body, lambda learner, result: (result[1](learner.batch(0)), learn(learner, result[0])))


# Containers that autograd keeps


class Keeping(torch.autograd.Function):
    @staticmethod
    def forward(ctx, value, log):
        ctx.log = log
        return value * 2

    @staticmethod
    def backward(ctx, gradient):
        ctx.log["total"] = gradient.sum()
        return gradient, None


class Weighing(torch.autograd.Function):
    @staticmethod
    def forward(ctx, value, weights):
        ctx.weights = weights
        return value * 2

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.weights[0], None


def with_a_logging_hook(learner, batch):
    log = learner.log
    return hooked(learner, batch, lambda gradient: log.update(total=gradient.sum()))


def with_a_logging_function(learner, batch):
    return Keeping.apply(learner.net(batch), learner.log).square().mean()


@pytest.mark.parametrize("body", [with_a_logging_hook, with_a_logging_function])
def test_the_callers_backward_pass_writes_to_an_older_dict(device, body):
    compared(device, body, learn, bodies=0)


def test_the_callers_backward_pass_writes_to_a_dict_that_the_step_returns(device):
    def body(learner, batch):
        log = {}
        return Keeping.apply(learner.net(batch), log).square().mean(), log

    compared(device, body, lambda learner, result: (learn(learner, result[0]), result[1]))


@pytest.mark.parametrize("when", ["always", "rarely", "after another pass"])
def test_the_step_changes_a_list_that_a_context_keeps(device, when):
    def body(learner, batch):
        weights = [2.0]
        loss = Weighing.apply(learner.net(batch), weights).square().mean()
        if when == "after another pass":
            learner.net(batch).sum().backward()
        if when != "rarely" or (batch[0, 1] - math.sin(11)).abs() < 1e-4:
            weights[0] = -3.0
        return learn(learner, loss)

    compared(device, body)


@pytest.mark.parametrize("is_older", [False, True])
def test_a_context_may_keep_a_tuple_or_an_older_list(device, is_older):
    older = [2.0]

    def body(learner, batch):
        return learn(learner, Weighing.apply(learner.net(batch), older if is_older else (2.0,)).square().mean())

    assert_in_graphs(compared(device, body, calls=30, bodies=0))


def test_a_checkpoint_is_given_a_list_that_grows(device):
    def body(learner, batch):
        features = [learner.net(batch)]
        for _ in range(2):
            features.append(checkpoint(lambda items: (items[-1] * 2).sin(), features, use_reentrant=False))
        return learn(learner, features[-1].sum())

    compared(device, body)


@pytest.mark.parametrize("reads_back", [False, True])
def test_a_function_reads_an_attribute_that_the_step_has_given_a_tensor(device, reads_back):
    class Tagged(torch.autograd.Function):
        @staticmethod
        def forward(ctx, value):
            return value * value.scale

        @staticmethod
        def backward(ctx, gradient):
            return gradient

    class Reading(Tagged):
        @staticmethod
        def forward(ctx, value):
            return value * (value.scale if value.max().item() > -5 else 1)

    def body(learner, batch):
        out = learner.net(batch)
        out.scale = 3.0
        return learn(learner, (Reading if reads_back else Tagged).apply(out).square().mean())

    compared(device, body)


@pytest.mark.parametrize("is_the_callers", [False, True])
def test_a_backward_pass_reads_an_attribute_that_a_tensor_got_after_the_forward_pass(device, is_the_callers):
    class Saving(torch.autograd.Function):
        @staticmethod
        def forward(ctx, value, other):
            ctx.save_for_backward(other)
            return value * other

        @staticmethod
        def backward(ctx, gradient):
            return gradient * getattr(ctx.saved_tensors[0], "scale", 1.0), None

    def body(learner, batch):
        loss = Saving.apply(learner.net(batch), other := batch[:, :2] * 2).sum()
        other.scale = 3.0
        return loss if is_the_callers else learn(learner, loss)

    compared(device, body, lambda learner, loss: learn(learner, loss) if is_the_callers else loss)
