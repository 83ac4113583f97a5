"""Updates with backward passes and optimisers, held against an undecorated twin."""

import copy
import inspect

import pytest
from support import plain, twins
from training_support import Learner, assert_in_graphs, learners, steps

import graphcap

torch = pytest.importorskip("torch")
nn = torch.nn
pytest.importorskip("torch.utils.checkpoint")

OPTIMISERS = [
    name
    for name, cls in vars(torch.optim).items()
    if inspect.isclass(cls) and name not in ("Optimizer", "LBFGS", "SparseAdam")
]


@pytest.mark.parametrize("name", OPTIMISERS)
def test_each_optimiser_with_its_defaults(torch, device, name):
    assert_in_graphs(learners(lambda: Learner(device, name)))


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("AdamW", {"foreach": False}),
        ("NAdam", {"foreach": False}),
        ("AdamW", {"fused": True}),
        ("AdamW", {"amsgrad": True, "weight_decay": 0.1, "maximize": True}),
        ("SGD", {"fused": True, "momentum": 0.9}),
        ("Adafactor", {"foreach": True}),
    ],
    ids=str,
)
def test_other_forms_of_optimisers(torch, device, name, options):
    learners(lambda: Learner(device, name, **options))


def test_a_net_with_many_weights(torch, device):
    learners(lambda: Learner(device, net=nn.Sequential(*(nn.Linear(4, 4) for _ in range(33)))), 12, last=4)


@pytest.mark.parametrize("is_older", [True, False], ids=["older", "new"])
@pytest.mark.parametrize("cls", [list, tuple])
def test_a_list_that_is_worked_on_in_place_stays_the_steps_own(torch, device, cls, is_older):
    def make():
        kept = cls(torch.ones(3, device=str(device)) for _ in range(2))

        def step(value):
            items = kept if is_older else cls([value * 2, value * 3])
            given_back = [torch._foreach_add_(items, 1.0) is items for _ in range(4)]
            sums = [item.sum().item() for item in items]
            if value[0] > 0.98:
                torch._foreach_neg_(items)
            return given_back, sums, [item.clone() for item in items]

        return step, lambda step, number: step(torch.full((3,), float(number), device=str(device)).sin()), kept

    twins(make)


def test_a_list_that_a_built_in_picks_is_not_replayed(torch, device):
    def make():
        def step(value):
            first, second = [value[0].item()], [value[1].item()]
            return first, second, max(first, second) is first

        return step, lambda step, number: step(torch.arange(2.0, device=str(device)).add(number).sin()), ()

    with pytest.warns(graphcap.FallbackWarning, match="the result of max"):
        twins(make, 20, last=10, bodies=10)


SCHEDULES = {
    "steps": lambda optimiser: torch.optim.lr_scheduler.StepLR(optimiser, 3, 0.9),
    "cosine": lambda optimiser: torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, 200),
    "function": lambda optimiser: torch.optim.lr_scheduler.LambdaLR(optimiser, lambda epoch: 1 / (1 + epoch)),
    "cycle": lambda optimiser: torch.optim.lr_scheduler.OneCycleLR(optimiser, 0.01, 1000),
}


@pytest.mark.filterwarnings("ignore::graphcap.RecaptureWarning")
@pytest.mark.parametrize("is_inside", [True, False], ids=["inside", "outside"])
@pytest.mark.parametrize("name", SCHEDULES)
def test_schedulers(torch, device, name, is_inside):
    def make():
        learner = Learner(device)
        scheduler = SCHEDULES[name](learner.optimiser)

        def step(batch):
            loss = learner.update(batch)
            is_inside and scheduler.step()
            return loss

        def call(step, number):
            return step(learner.batch(number)), is_inside or scheduler.step(), plain(learner.tolist())

        return step, call, vars(scheduler)["_last_lr"]

    twins(make)


def test_autocast_with_a_scaler_that_skips_steps(torch, device):
    def make():
        learner, kind = Learner(device), "cuda" if device.is_cuda else "cpu"
        scaler = torch.amp.GradScaler(kind, init_scale=2.0**16, growth_factor=16, growth_interval=3)

        def step(batch):
            learner.optimiser.zero_grad()
            with torch.autocast(kind, torch.float16):  # a weight that is used twice is cast once
                loss = (learner.net(batch) * learner.net(batch.cos())).float().sum()
            scaler.scale(loss).backward()
            scaler.unscale_(learner.optimiser)
            scaler.step(learner.optimiser)
            scaler.update()
            return scaler.get_scale()

        return learner, step

    assert_in_graphs(learners(make, 90, bodies=2))


def test_gradients_gather_over_calls_and_are_zeroed_in_place(torch, device):
    def make():
        learner, count = Learner(device, "SGD", momentum=0.9), {"calls": 0}

        def step(batch):
            learner.net(batch).sum().backward()
            count["calls"] += 1
            if count["calls"] % 4 == 0:
                learner.optimiser.step()
                learner.optimiser.zero_grad(set_to_none=False)

        return learner, step

    assert_in_graphs(learners(make))


def test_a_penalty_on_gradients(torch, device):
    def body(learner, batch):
        batch = batch.clone().requires_grad_()
        (slope,) = torch.autograd.grad(learner.net(batch).sum(), batch, create_graph=True)
        learner.optimiser.zero_grad()
        slope.norm(dim=1).sub(1).square().prod().backward()
        learner.optimiser.step()
        return slope.detach()

    steps(body, learner=lambda: Learner(device))


def test_a_rate_that_follows_a_read_back_between_forward_and_backward(torch, device):
    def body(learner, batch):
        for rows in batch.chunk(2):
            out, group = learner.net(rows), learner.optimiser.param_groups[0]
            with torch.inference_mode():
                if rows[0, 0] > 0.5:
                    group["lr"] = max(1e-5, group["lr"] / 1.5)
                elif rows[0, 0] < -0.5:
                    group["lr"] = min(1e-2, group["lr"] * 1.5)
            learner.optimiser.zero_grad()
            out.square().mean().backward()
            learner.optimiser.step()

    assert_in_graphs(steps(body, 200, lambda: Learner(device), bodies=2))


def test_weights_that_are_frozen_for_a_while_and_moved_through_data(torch, device):
    def body(learner, batch):
        first, last = learner.net[0], learner.net[-1]
        for weight in last.parameters():
            weight.requires_grad = False
        loss = learner.update(batch)
        rare = last.weight.requires_grad if batch[0, 1] > 0.98 else None
        last.requires_grad_(True)
        for _ in range(3):
            first.weight.data.mul_(0.99).add_(0.001)
        return loss, rare

    steps(body, 100, lambda: Learner(device), bodies=1)


def test_outputs_of_several_calls_go_into_one_backward_pass(torch, device):
    def make():
        learner = Learner(device)

        def step(batch):
            for _ in range(4):  # a graph's results, which autograd saves
                batch = (batch * 1.5).sin()
            return learner.net(batch)

        def call(step, number):
            learner.optimiser.zero_grad()
            outs = [step(learner.batch(3 * number + at)) for at in range(3)]
            (slope,) = torch.autograd.grad(outs[2].sum(), learner.net[0].weight, create_graph=True)
            (outs[0] * outs[1]).sum().add(slope.square().sum()).backward()
            learner.optimiser.step()
            return outs, [out.grad_fn.name() for out in outs], plain(learner.tolist())

        return step, call, ()

    twins(make, 30, last=10, bodies=-20)


def test_a_state_that_carries_its_graph_from_call_to_call(torch, device):
    def make():
        cell = nn.GRUCell(4, 3)
        learner, kept = Learner(device, net=cell), {"state": torch.zeros(6, 3, device=str(device))}

        def step(batch):
            kept["state"] = cell(batch, kept["state"])

        def call(step, number):
            step(learner.batch(number))
            if number % 4 == 3:
                kept["state"].sum().backward()
                kept["state"] = kept["state"].detach()
            return kept["state"], plain(learner.tolist())

        return step, call, ()

    twins(make)


class Recurrent(nn.Module):
    def __init__(self, cls):
        super().__init__()
        self.inner = cls(4, 5, 2)

    def forward(self, batch):
        return self.inner(batch.view(3, 2, 4))[0]


class Gaussian(nn.Module):
    def __init__(self):
        super().__init__()
        self.mean, self.spread = nn.Linear(4, 2), nn.Parameter(torch.ones(2))

    def forward(self, batch):
        normal = torch.distributions.Normal(self.mean(batch), self.spread, validate_args=True)
        choice = torch.distributions.Categorical(logits=normal.rsample(), validate_args=True)
        return normal.log_prob(normal.sample()).sum(1) + normal.entropy().sum(1) + choice.log_prob(choice.sample())


NETS = {
    "gru": lambda: Recurrent(nn.GRU),
    "lstm": lambda: Recurrent(nn.LSTM),
    "distributions": Gaussian,
    "norms and dropout": lambda: nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(0.3), nn.LayerNorm(8)),
    "convolution": lambda: nn.Sequential(nn.Unflatten(1, (1, 4)), nn.Conv1d(1, 3, 2), nn.ReLU(True), nn.Flatten()),
    "attention": lambda: nn.TransformerEncoderLayer(4, 2, 8),
}


@pytest.mark.parametrize("name", NETS)
def test_policies(torch, device, name):
    assert_in_graphs(learners(lambda: Learner(device, net=NETS[name]())))


@pytest.mark.filterwarnings("ignore:`torch.jit")
def test_a_scripted_module(torch, device):
    def body(learner, batch):
        learner.optimiser.zero_grad()
        learner.net(batch).square().mean().backward()
        learner.optimiser.step()

    if not hasattr(torch.jit, "script"):
        pytest.skip("this torch has no TorchScript")
    steps(body, learner=lambda: Learner(device, net=torch.jit.script(NETS["norms and dropout"]())))


def test_validation_still_raises(torch, device):
    def make():
        learner = Learner(device, net=Gaussian())

        def call(step, number):
            return step(learner.batch(number) * (torch.nan if number == 50 else 1)), plain(learner.tolist())

        return learner.update, call, ()

    twins(make, bodies=2)  # the call that raises, and the next, which finds no gradients to drop


def test_a_checkpoint_is_loaded_between_calls(torch, device):
    def make():
        learner, saved = Learner(device), []

        def call(step, number):
            if number == 20:
                saved.extend(copy.deepcopy([learner.net.state_dict(), learner.optimiser.state_dict()]))
            if number == 30:
                learner.net.load_state_dict(saved[0]), learner.optimiser.load_state_dict(saved[1])
            return step(learner.batch(number)), plain(learner.tolist())

        return learner.update, call, ()

    twins(make)


@pytest.mark.filterwarnings("ignore::graphcap.FallbackWarning")
@pytest.mark.parametrize("register", ["register_hook", "register_post_accumulate_grad_hook"])
def test_a_hook_that_comes_later_shares_state_with_the_step(torch, device, register):
    def make():
        learner, seen = Learner(device), [0]

        def count(_):
            seen[0] += 1

        def step(batch):
            return learner.update(batch), seen[0]

        def call(step, number):
            if number == 55:
                getattr(learner.net[0].weight, register)(count)
            return step(learner.batch(number))

        return step, call, learner.tolist()

    twins(make, bodies=5)


def test_the_count_of_writes_of_a_new_argument(torch, device):
    def make():
        def call(step, number):
            value = torch.ones(3, device=str(device))
            for _ in range(number % 3):
                value.add_(1)
            return step(value)

        return lambda value: (value.sum().item(), value._version, value.mul_(2)._version), call, ()

    twins(make)


def with_a_hook(out):
    out.register_hook(lambda grad: grad * 2).remove()
    return out


def with_other_data(out):
    out.data = out.data * 2
    return out


@pytest.mark.parametrize(
    "through",
    [
        with_a_hook,
        with_other_data,
        lambda out: torch.utils.checkpoint.checkpoint(torch.sin, out, use_reentrant=True),
    ],
)
def test_what_cannot_be_replayed_is_right_and_names_its_line(torch, device, through):
    def body(learner, batch):
        learner.optimiser.zero_grad()
        through(learner.net(batch)).square().sum().backward()
        learner.optimiser.step()

    with pytest.warns(graphcap.FallbackWarning, match=r"test_training.py:\d+"):
        stage = steps(body, 20, lambda: Learner(device), last=10, bodies=10)
    assert graphcap.stats(stage).replays == 0


def test_a_backward_pass_into_an_older_graph_is_not_replayed(torch, device):
    def make():
        learner = Learner(device)

        def step(out):
            out.square().sum().backward()

        return step, lambda step, number: (step(learner.net(learner.batch(number))), plain(learner.tolist())), ()

    with pytest.warns(graphcap.FallbackWarning, match="older graph of out"):
        twins(make, 20, last=10, bodies=10)


def test_verify_holds_an_update_against_its_body(torch, device):
    with graphcap.verify():
        learners(lambda: Learner(device), 12, last=5)
