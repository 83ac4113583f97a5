"""Whole updates of several kinds: sampling, second derivatives, solvers, masks, and other people's libraries.

Each workload is a function of a ``Setup`` that returns ``step(number)``, which returns a tensor that depends on all of
the work. It passes its update through ``setup.wrap``, which leaves it plain, decorates it, or captures it by hand.
"""

import copy
import itertools
import types
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import nn
from torch.nn import functional


class Setup(NamedTuple):
    device: str
    wrap: Callable
    is_small: bool = False
    is_by_hand: bool = False

    def size(self, full, small):
        return small if self.is_small else full

    def random(self, *shape):
        return torch.randn(*shape, device=self.device)

    def network(self, *widths, activation=nn.ELU):
        layers = [layer for pair in itertools.pairwise(widths) for layer in (nn.Linear(*pair), activation())]
        return nn.Sequential(*layers[:-1]).to(self.device)

    def adam(self, weights):
        """A hand graph needs the capturable form, which has other bits."""
        return torch.optim.Adam(weights, 3e-4, capturable=self.is_by_hand)


def descend(optimiser, loss):
    optimiser.zero_grad()
    loss.backward()
    optimiser.step()
    return loss.detach()


def soft_actor_critic(setup):
    """Samples a buffer that grows, and has two optimisers and target networks. A hand graph samples a fixed size."""
    width, batch = setup.size(256, 16), setup.size(256, 8)
    actor = setup.network(48, width, width, 24)
    critics = nn.ModuleList(setup.network(60, width, width, 1) for _ in range(2))
    targets = copy.deepcopy(critics).requires_grad_(False)
    for_actor, for_critics = setup.adam(actor.parameters()), setup.adam(critics.parameters())
    buffer, filled = [setup.random(20_000, columns) for columns in (48, 12, 1, 48)], types.SimpleNamespace(rows=0)

    def act(states):
        mean, log_spread = actor(states).chunk(2, dim=1)
        policy = torch.distributions.Normal(mean, log_spread.clamp(-5, 2).exp(), validate_args=False)
        drawn = policy.rsample()
        actions = drawn.tanh()
        return actions, (policy.log_prob(drawn) - torch.log(1 + 1e-6 - actions.square())).sum(1, keepdim=True)

    def values(networks, states, actions):
        return [network(torch.cat([states, actions], dim=1)) for network in networks]

    @setup.wrap
    def update():
        rows = torch.randint(filled.rows, (batch,), device=setup.device)
        states, actions, rewards, successors = [column[rows] for column in buffer]
        with torch.no_grad():
            next_actions, log_prob = act(successors)
            wanted = rewards + 0.99 * (torch.minimum(*values(targets, successors, next_actions)) - 0.2 * log_prob)
        loss = descend(for_critics, sum((value - wanted).square().mean() for value in values(critics, states, actions)))
        actions, log_prob = act(states)
        descend(for_actor, (0.2 * log_prob - torch.minimum(*values(critics, states, actions))).mean())
        for target, weight in zip(targets.parameters(), critics.parameters(), strict=True):
            target.data.copy_(0.995 * target.data + 0.005 * weight.data)
        return loss

    def step(number):
        filled.rows = min(500 + 3 * number, len(buffer[0]))
        return update()

    return step


def physics_informed(setup):
    """Fits Burgers' equation, whose residual has first and second derivatives of the network."""
    field = setup.network(2, *[setup.size(64, 8)] * 4, 1, activation=nn.Tanh)
    optimiser = setup.adam(field.parameters())

    def gradient(value, points):
        return torch.autograd.grad(value, points, torch.ones_like(value), create_graph=True)[0]

    @setup.wrap
    def update(given):
        points = given.detach().requires_grad_()
        speed = field(points).squeeze(1)
        by_place, by_time = gradient(speed, points).unbind(1)
        residual = by_time + speed * by_place - 0.01 * gradient(by_place, points)[:, 0] - points[:, 0].cos()
        return descend(optimiser, residual.square().mean())

    return lambda number: update(setup.random(setup.size(2048, 8), 2))


def molecular_dynamics(setup):
    """Moves atoms along the gradient of an energy that two of e3nn's tensor products give."""
    from e3nn import o3  # noqa: PLC0415

    atoms, directions = setup.size(64, 6), o3.Irreps("0e + 1o")
    layers = [("8x0e", "8x0e + 4x1o"), ("8x0e + 4x1o", "8x0e")]
    products = [
        o3.FullyConnectedTensorProduct(a, directions, b, shared_weights=False).to(setup.device) for a, b in layers
    ]
    filters = [setup.network(8, 32, product.weight_numel).requires_grad_(False) for product in products]
    species, places, speeds = setup.random(atoms, 8), 2 * setup.random(atoms, 3), setup.random(atoms, 3)
    senders, receivers = torch.tensor(list(itertools.permutations(range(atoms), 2)), device=setup.device).T.contiguous()
    centres = torch.linspace(0, 3, 8, device=setup.device)

    @setup.wrap
    def advance():
        here = places.add_(speeds, alpha=0.005).detach().requires_grad_()
        bonds, features = here[senders] - here[receivers], species
        angular = o3.spherical_harmonics(directions, bonds, normalize=True)
        radial = (bonds.norm(dim=1, keepdim=True) - centres).square().neg().exp()
        for product, weights in zip(products, filters, strict=True):
            messages = product(features[senders], angular, weights(radial))
            features = messages.new_zeros(atoms, messages.shape[1]).index_put((receivers,), messages, accumulate=True)
        speeds.sub_(torch.autograd.grad(features.tanh().sum(), here)[0], alpha=0.005)
        return speeds.sum()

    return lambda number: advance()


class ResidualBlock(nn.Module):
    def __init__(self, given, made):
        super().__init__()
        stride = made // given
        first, second = nn.Conv2d(given, made, 3, stride, 1, bias=False), nn.Conv2d(made, made, 3, 1, 1, bias=False)
        self.main = nn.Sequential(first, nn.BatchNorm2d(made), nn.ReLU(), second, nn.BatchNorm2d(made))
        projection = nn.Conv2d(given, made, 1, stride, bias=False), nn.BatchNorm2d(made)
        self.shortcut = nn.Sequential(*projection[: 2 * (stride > 1)])

    def forward(self, images):
        return (self.main(images) + self.shortcut(images)).relu()


def residual_network(setup):
    """Trains a ResNet-18 on small images, in bfloat16 under autocast."""
    widths, batch = setup.size([64, 64, 64, 128, 128, 256, 256, 512, 512], [4, 8]), setup.size(32, 2)
    stem = nn.Conv2d(3, widths[0], 7, 2, 3, bias=False), nn.BatchNorm2d(widths[0]), nn.ReLU(), nn.MaxPool2d(3, 2, 1)
    blocks = itertools.starmap(ResidualBlock, itertools.pairwise(widths))
    network = nn.Sequential(*stem, *blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(widths[-1], 10))
    optimiser = setup.adam(network.to(setup.device).parameters())

    @setup.wrap
    def update(images, labels):
        with torch.autocast(torch.device(setup.device).type, torch.bfloat16):
            loss = functional.cross_entropy(network(images), labels)
        return descend(optimiser, loss)

    return lambda number: update(setup.random(batch, 3, 32, 32), torch.randint(10, (batch,), device=setup.device))


def graph_network(setup):
    """Classifies the nodes of a graph, with the loss over a mask that changes."""
    nodes, width = setup.size(2708, 12), setup.size(64, 8)
    layers = nn.ModuleList(setup.network(width, width, width) for _ in range(6))
    features, labels = setup.random(nodes, width), torch.randint(width, (nodes,), device=setup.device)
    senders, receivers = torch.randint(nodes, (2, 4 * nodes), device=setup.device)
    optimiser = setup.adam(layers.parameters())

    @setup.wrap
    def update(mask):
        hidden = features
        for layer in layers:
            gathered = torch.zeros_like(hidden).index_put((receivers,), hidden[senders], accumulate=True)
            hidden = hidden + functional.dropout(layer(gathered / 4), 0.1)
        return descend(optimiser, functional.cross_entropy(hidden[mask], labels[mask], reduction="sum"))

    return lambda number: update(setup.random(nodes) > 0)


def neural_ode(setup):
    """Trains through torchdiffeq's Runge-Kutta solver, which reads its times back in every step."""
    from torchdiffeq import odeint  # noqa: PLC0415

    dynamics, times = setup.network(2, 64, 2, activation=nn.Tanh), torch.linspace(0, 1, setup.size(10, 3))
    optimiser, times = setup.adam(dynamics.parameters()), times.to(setup.device)

    @setup.wrap
    def update(start):
        end = odeint(lambda _, state: 2 * dynamics(state), start, times, method="rk4")[-1]
        return descend(optimiser, (end - start.flip(1)).square().mean())

    return lambda number: update(setup.random(64, 2))


def quasi_newton(setup):
    """L-BFGS decides on the host after every product, so it has little to gain."""
    network, inputs = setup.network(2, 32, 32, 1, activation=nn.Tanh), setup.random(setup.size(512, 8), 2)
    optimiser = torch.optim.LBFGS(network.parameters(), 0.1, max_iter=4, history_size=5)

    def closure():
        optimiser.zero_grad()
        loss = (network(inputs) - inputs.prod(1, keepdim=True).sin()).square().mean()
        loss.backward()
        return loss

    update = setup.wrap(lambda: optimiser.step(closure).detach())
    return lambda number: update()


def _agent(setup, name, **options):
    import stable_baselines3  # noqa: PLC0415

    options["policy_kwargs"] = setup.size(None, {"net_arch": [8]})
    return getattr(stable_baselines3, name)("MlpPolicy", "Pendulum-v1", seed=1, device=setup.device, **options)


def _off_policy(setup, name):
    agent = _agent(setup, name, learning_starts=10**6).learn(120)
    train = setup.wrap(agent.train)

    def step(number):
        agent.replay_buffer.pos = 60 + number % 59
        train(gradient_steps=1, batch_size=setup.size(256, 8))
        return next(agent.critic.parameters()).detach().clone()

    return step


def stable_baselines_sac(setup):
    return _off_policy(setup, "SAC")


def stable_baselines_td3(setup):
    return _off_policy(setup, "TD3")


def stable_baselines_ppo(setup):
    agent = _agent(setup, "PPO", n_steps=setup.size(256, 32), batch_size=setup.size(64, 8), n_epochs=4)
    _, callback = agent._setup_learn(10**6)
    agent.collect_rollouts(agent.env, callback, agent.rollout_buffer, agent.n_steps)
    train = setup.wrap(agent.train)
    return lambda number: (train(), next(agent.policy.parameters()).detach().clone())[1]


AGAINST_HAND = (soft_actor_critic, physics_informed, molecular_dynamics, residual_network)
AGAINST_PLAIN = {
    graph_network: 1.5,
    neural_ode: 3,
    stable_baselines_sac: 3,
    stable_baselines_td3: 2,
    stable_baselines_ppo: 2,
    quasi_newton: 1 / 1.1,
}
"""No hand graph can hold these. Each is to be so many times as fast as plain calls."""
