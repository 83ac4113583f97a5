"""The rewards, terminations and observations of a four-legged robot: a few hundred small ops on short rows."""

import torch

JOINTS, BODIES = 12, 17


def into_the_body_frame(rotation, vector):
    scalar, axis = rotation[:, :1], rotation[:, 1:]
    twice = 2 * torch.linalg.cross(axis, vector)
    return vector - scalar * twice + torch.linalg.cross(axis, twice)


def closeness(error, width):
    return (error.square().sum(1) / -width).exp()


class Quadruped:
    def __init__(self, setup):
        worlds = setup.size(4096, 8)
        self.pose, self.speed, self.command, self.gravity = (setup.random(worlds, size) for size in (19, 18, 3, 3))
        self.action, self.last_action, self.torque, self.last_speed, self.home = setup.random(5, worlds, JOINTS)
        self.contact, self.place, self.slip = setup.random(3, worlds, BODIES, 3)
        self.airtime, self.noise = setup.random(worlds, 4).abs(), setup.random(worlds, 48)
        self.feet, self.knees = torch.arange(1, BODIES, device=setup.device).view(4, 4).T[[3, 1]]
        self.order, self.age = torch.randperm(JOINTS, device=setup.device), torch.zeros(worlds, device=setup.device)
        self.totals = list(torch.zeros(16, worlds, device=setup.device))

    def seen_from_the_body(self, vector):
        rotation = self.pose[:, 3:7]
        return into_the_body_frame(rotation / rotation.norm(dim=1, keepdim=True).clamp(min=1e-6), vector)

    def linear(self):
        return self.seen_from_the_body(self.speed[:, :3])

    def angular(self):
        return self.seen_from_the_body(self.speed[:, 3:6])

    def angles(self):
        return self.pose[:, 7:][:, self.order] - self.home

    def rates(self):
        return self.speed[:, 6:][:, self.order]

    def touching(self, bodies, force=1.0):
        return self.contact[:, bodies].norm(dim=2) > force

    def terms(self):
        is_moving, sliding = self.command[:, :2].norm(dim=1) > 0.1, self.slip[:, self.feet, :2].norm(dim=2)
        yield closeness(self.command[:, :2] - self.linear()[:, :2], 0.25)
        yield closeness(self.command[:, 2:] - self.angular()[:, 2:], 0.5)
        yield closeness(self.angles(), 4.0)
        yield self.linear()[:, 2].square()
        yield self.angular()[:, :2].square().sum(1)
        yield self.seen_from_the_body(self.gravity)[:, :2].square().sum(1)
        yield self.torque.square().sum(1)
        yield (self.torque * self.rates()).clamp(min=0).sum(1)
        yield ((self.rates() - self.last_speed) / 0.02).square().sum(1)
        yield (self.action - self.last_action).square().sum(1)
        yield (self.angles().abs() - 0.9).clamp(min=0).sum(1)
        yield self.angles().abs().sum(1) * ~is_moving
        yield ((self.airtime - 0.4) * (self.touching(self.feet) & (self.airtime > 0))).sum(1) * is_moving
        yield (sliding * self.touching(self.feet)).sum(1)
        yield ((self.place[:, self.feet, 2] - 0.08).square() * (2 * sliding).tanh()).sum(1)
        yield self.touching(self.knees).sum(1) * (self.age * 0.05).cos()

    def step(self):
        self.age += 1
        reward = torch.zeros_like(self.age)
        for number, (term, total) in enumerate(zip(self.terms(), self.totals, strict=True)):
            weighted = term * (1 - number / 6) * 0.02
            reward += weighted
            total += weighted
        down = self.seen_from_the_body(self.gravity)
        is_done = (self.age > 999) | (down[:, 2] > 3) | self.touching(self.knees, 4.0).any(1)
        self.age.masked_fill_(is_done, 0)
        self.airtime.copy_((self.airtime + 0.02) * ~self.touching(self.feet))
        self.last_action.copy_(self.action)
        self.last_speed.copy_(self.rates())
        parts = [self.linear(), self.angular(), down, self.command, self.angles(), self.rates() / 20, self.action]
        noises = self.noise.split([part.shape[1] for part in parts], 1)
        noisy = [(part + 0.05 * noise).clamp(-50, 50) for part, noise in zip(parts, noises, strict=True)]
        return torch.cat(noisy, 1), torch.cat([*parts, self.airtime], 1), reward, is_done


def legged_rewards(setup):
    """Has the form that ``updates.py`` describes."""
    step = setup.wrap(Quadruped(setup).step)
    return lambda number: step()[2]
