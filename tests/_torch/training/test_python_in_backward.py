"""Functions, hooks and checkpoints share state with the step, which a replay must neither copy nor write too late."""


import pytest
from support import plain, twins
from training_support import Learner

torch = pytest.importorskip("torch")
pytestmark = [pytest.mark.usefixtures("torch"), pytest.mark.filterwarnings("ignore::graphcap.FallbackWarning")]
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
