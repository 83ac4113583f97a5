"""Steps made of kernels so small that launching them is all the cost."""

import warp as wp

wp.set_module_options({"enable_backward": False})

SIZE = 256


@wp.kernel
def relax(x: wp.array(dtype=float), goal: float):
    i = wp.tid()
    x[i] = 0.99 * x[i] + 0.01 * goal


@wp.kernel
def blend(x: wp.array(dtype=float), y: wp.array(dtype=float)):
    i = wp.tid()
    x[i] = 0.5 * (x[i] + y[i]) + 1.0


class Chains:
    """Independent chains, in which each kernel needs the one before."""

    def __init__(self, count, length):
        self.buffers = [wp.zeros(SIZE, dtype=float) for _ in range(count)]
        self.length = length

    def step(self):
        for x in self.buffers:
            for link in range(self.length):
                wp.launch(relax, dim=SIZE, inputs=[x, float(link + 1)])

    def arrays(self):
        return dict(enumerate(self.buffers))


class FewArrays:
    """Two launches on three arrays, beside any amount of state that the step never reads."""

    def __init__(self, unread=0):
        self.x, self.y, self.z = (wp.zeros(SIZE, dtype=float) for _ in range(3))
        for index in range(unread):
            setattr(self, f"unread_{index}", wp.empty(1, dtype=float))
        self.history = [float(index) for index in range(100 * unread)]

    def step(self):
        wp.launch(blend, dim=SIZE, inputs=[self.x, self.y])
        wp.launch(blend, dim=SIZE, inputs=[self.z, self.x])


class Clocked:
    """A chain whose first kernels take a new float on every call."""

    def __init__(self, changing, unchanged=0):
        self.x = wp.zeros(SIZE, dtype=float)
        self.changing, self.unchanged, self.time = changing, unchanged, 0.0

    def step(self):
        self.time += 0.125
        for _ in range(self.changing):
            wp.launch(relax, dim=SIZE, inputs=[self.x, self.time])
        for _ in range(self.unchanged):
            wp.launch(relax, dim=SIZE, inputs=[self.x, 1.0])


class NeverTheSame:
    """Spells the call's number in two kernels, so that no graph ever fits twice."""

    def __init__(self):
        self.x, self.y = (wp.zeros(SIZE, dtype=float) for _ in range(2))
        self.calls = 0

    def step(self):
        self.calls += 1
        for bit in range(12):
            if self.calls >> bit & 1:
                wp.launch(blend, dim=SIZE, inputs=[self.x, self.y])
            else:
                wp.launch(relax, dim=SIZE, inputs=[self.x, 1.0])


class WithTemporary:
    def __init__(self):
        self.x = wp.zeros(SIZE, dtype=float)

    def step(self):
        wp.launch(blend, dim=SIZE, inputs=[self.x, wp.zeros(16 * SIZE, dtype=float)])
