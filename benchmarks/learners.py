"""Training updates as people write them, and the hand-written graph that they are held against."""

import itertools
import math

import torch
import warp as wp
from torch import nn

import graphcap.torch

OBSERVATIONS, ACTIONS = 48, 12


def mlp(*widths):
    layers = (layer for pair in itertools.pairwise(widths) for layer in (nn.Linear(*pair), nn.ELU()))
    return nn.Sequential(*layers)[:-1]


class Ppo:
    def __init__(self, device, **adam):
        torch.manual_seed(0)
        self.actor = mlp(OBSERVATIONS, 512, 256, 128, ACTIONS).to(device)
        self.critic = mlp(OBSERVATIONS, 512, 256, 128, 1).to(device)
        self.log_std = nn.Parameter(torch.zeros(ACTIONS, device=device))
        self.weights = [*self.actor.parameters(), *self.critic.parameters(), self.log_std]
        self.optimiser = torch.optim.Adam(self.weights, 1e-4, **adam)

    @staticmethod
    def batch(size, device):
        seen, actions = torch.randn(size, OBSERVATIONS, device=device), torch.randn(size, ACTIONS, device=device)
        return seen, actions, -actions.square().sum(1) / 2 - 11, *torch.randn(2, size, device=device).clone()

    def loss(self, seen, actions, old_log_prob, advantages, returns):
        error = (actions - self.actor(seen)) / self.log_std.exp()
        log_prob = (-error.square() / 2 - self.log_std - math.log(2 * math.pi) / 2).sum(1)
        ratio = (log_prob - old_log_prob).exp()
        surrogate = torch.max(-advantages * ratio, -advantages * ratio.clamp(0.8, 1.2)).mean()
        return surrogate + (self.critic(seen)[:, 0] - returns).square().mean() - 0.01 * self.log_std.sum()

    def update(self, *batch):
        self.optimiser.zero_grad()
        loss = self.loss(*batch)
        loss.backward()
        nn.utils.clip_grad_norm_(self.weights, 1.0)
        self.optimiser.step()
        return loss.detach()


@wp.kernel
def swing(state: wp.array(dtype=wp.vec2), torque: wp.array(dtype=float), dt: float, out: wp.array(dtype=wp.vec2)):
    i = wp.tid()
    speed = state[i][1] + dt * (torque[i] - 9.81 * wp.sin(state[i][0]))
    out[i] = wp.vec2(state[i][0] + dt * speed, speed)


class Pendulums(torch.autograd.Function):
    """Four substeps on a tape."""

    @staticmethod
    def forward(ctx, state, torque):
        ctx.tape, ctx.torque = wp.Tape(), wp.from_torch(torque.detach(), requires_grad=True)
        ctx.states = [wp.from_torch(state.detach(), wp.vec2, requires_grad=True)]
        with ctx.tape:
            for _ in range(4):
                ctx.states.append(wp.empty_like(ctx.states[0]))
                wp.launch(swing, len(state), [ctx.states[-2], ctx.torque, 0.01], [ctx.states[-1]])
        return wp.to_torch(ctx.states[-1], requires_grad=False)

    @staticmethod
    def backward(ctx, gradient):
        ctx.tape.backward(grads={ctx.states[-1]: wp.from_torch(gradient.contiguous(), wp.vec2)})
        return wp.to_torch(ctx.states[0].grad), wp.to_torch(ctx.torque.grad)


class Controller:
    """Learns to hold pendulums upright, with gradients through 16 steps of their simulation."""

    def __init__(self, device, **adam):
        torch.manual_seed(0)
        self.policy = mlp(2, 64, 64, 1).to(device)
        self.weights = list(self.policy.parameters())
        self.optimiser = torch.optim.Adam(self.weights, 1e-4, **adam)

    @staticmethod
    def batch(size, device):
        return (torch.randn(size, 2, device=device),)

    def loss(self, state):
        cost = 0.0
        for _ in range(16):
            state = Pendulums.apply(state, self.policy(state).view(-1))
            cost = cost + state[:, 0].cos().mean()
        return cost

    def update(self, *batch):
        self.optimiser.zero_grad()
        loss = self.loss(*batch)
        loss.backward()
        self.optimiser.step()
        return loss.detach()


def _updating(setup, cls, rows):
    """Give a learner the form that ``updates.py`` describes, with five batches that take turns."""
    learner = cls(setup.device, capturable=setup.is_by_hand)
    batches, update = [cls.batch(setup.size(rows, 8), setup.device) for _ in range(5)], setup.wrap(learner.update)
    return lambda number: update(*batches[number % 5])


def ppo_update(setup):
    return _updating(setup, Ppo, 4096)


def large_ppo_update(setup):
    """Its kernels fill the device, so graphs and fusing have little to give, and must cost nothing."""
    return _updating(setup, Ppo, 24_576)


def through_a_simulation(setup):
    return _updating(setup, Controller, 4096)


def hand_graph(plain, batch):
    """Static buffers and one capture of a plain update that has run before. Its optimiser must be capturable."""
    buffers, graph = [tensor.clone() for tensor in batch], torch.cuda.CUDAGraph()
    with graphcap.torch.graph(graph):
        loss = plain(*buffers)

    def update(*batch):
        if batch:
            torch._foreach_copy_(buffers, batch)
        graph.replay()
        return loss

    return update
