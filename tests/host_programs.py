"""Writes steps that mix every kind of host work. After each line there is a side exit, which a switch selects."""

import random
from typing import NamedTuple

NUMBERS = """a b s.t 0.5 float(s.n) rng.random() value(s.x) float(next(ticks)) float(v[0]) float(seen[1])
    measure(s)""".split()
PLAIN = [
    *("bump(s.x, {0})", "bump(s.y, {0} - {1})", "a = {0} * 0.5", "b = min({0}, {1})", "a, b = b, a", "s.t = {0} % 7"),
    *("s.n += 1", "s.x, s.y = s.y, s.x", "print('at', {0})", "print(f'{{a:.2f}}', s.n)", "s.log['k'] = {0}"),
    *("s.seen.append({0})", "v = s.y.numpy().copy()", "s.y.assign(v * 0.5)", "v = gen.random(2, np.float32)"),
    *("s.x.fill_({0})", "s.kept = [a, v]", "a = halve({0})", "wp.synchronize()"),
    "wp.launch(add, 1 + int(rng.random() * 2), [s.x, {0}])",
    "if s.noise: bump(s.junk); time.perf_counter()",
]
TEMPORARIES = [
    *("w = wp.clone(s.x)", "bump(w, {0})", "wp.launch(add_array, 2, [s.y, w])", "w, z = z, w", "z = wp.clone(w)"),
    *("z = w if rng.random() < 0.5 else z", "z = wp.full(2, 3.0)", "wp.copy(s.x, z)", "bump(z[1:], {0})"),
    *("big = wp.full(300_000, 1.5)", "big = wp.clone(big)", "bump(big[:2], {0})", "wp.copy(w, big, count=2)"),
    *("big = wp.full(500_000, 0.5); bump(big[:2])", "spread(s, w)", "z.mark = 'one' if a > b else 'two'"),
    *("s.log['mark'] = getattr(z, 'mark', None)", "wp.zeros(1 + rng.randrange(3))"),
    "wp.launch(add_array, 2, [s.x, wp.array(np.ones(2, np.float32))])",
]
VIEWS = [
    *("seen = w.numpy()", "seen = z.numpy()[::-1]", "seen = s.x.numpy()", "seen = np.asarray(seen)", "v = seen + v"),
    *("seen = seen.astype(np.float32, copy=False)", "seen, _ = np.atleast_1d(seen, v)", "seen = seen.reshape(-1)"),
    *("v = np.asarray(v)", "v *= 0.5", "v = next(rows)", "v = s.rows_of_v[0]", "b = float(v is s.rows_of_v[1])"),
]
EDGES = [
    *("wp.launch(store, 1, [s.bits, rng.getrandbits(32)])", "wp.launch(store, 1, [s.bits, rng.getrandbits(65)])"),
    *("s.big.fill_(0.0); bump(s.big, 10.0 ** rng.randrange(30, 50))", "print('#' * rng.randrange(3) + '|')"),
    *("s.log['text'] = 'x' * (s.n % 3) + 'y' * rng.randrange(2)", "a = max(0, rng.random() - 0.5)", "b = -0.0 * b"),
    *("b = float(rng.randrange(2) * 2**70 % 7)", "print(repr('ab'[: rng.randrange(3)]), len(str(s.n)))"),
    "a = np.float32({0}) * 2",
]
TORCH = [
    *("p = (p * 0.5 + q).sin()", "q = torch.rand_like(q) - p.square() * {0}", "p, q = q, p", "s.u += p.tanh() * 0.5"),
    *("ids = (q + torch.rand_like(q) > 0.8).nonzero().flatten()", "s.u[ids] = float({0})", "b = float(len(ids))"),
    *("s.u[ids] += torch.randn(len(ids), device=p.device).abs().sqrt()", "a = p.sum().item()", "p = p.flip(0) + s.u"),
    *("s.view[:] = (p[:2] + s.view).cos()", "s.rows[s.n % 3] = q", "q = s.rows[s.n % 3] * 2 + 1", "p = s.u"),
    *("s.u = s.u.clamp(-2, 2)", "s.log['p'] = p[2:]", "s.u[q > 0.5] = 0.0", "q.mul_(0.5).add_(s.u[ids].sum())"),
    *("m *= 0.5", "m = m.abs()", "m += p[0]", "m = (m.float() * 2 + 1).cos().sin()", "m = m.contiguous().view(-1)"),
    *("p = p + m[:8].float() * 2 + 1 + 1", "q = q.to(p.device).contiguous()", "m = m[:].float()", "b = float(p is q)"),
    *(
        "p = p[:8].float()",
        "q = q + m.view(2, -1)[:, :4].float().reshape(-1)",
        "p = next(tensors)",
        "q = s.ring[0] * q",
    ),
    *("torch.add(wp.to_torch(s.x), 1, out=wp.to_torch(s.y))", "a = wp.to_torch(s.x).sum().item()"),
    *("wp.to_torch(w).mul_(0.5)", "wp.copy(s.y, wp.from_torch(p[:2].clone()))", "s.x, s.y = s.y, s.x"),
]
BLOCKS = [
    *("if rng.random() < 0.3:", "if {0} > {1}:", "if s.n % 2:", "while rng.random() < 0.5:", "for _ in range(2):"),
    *("for trip in range(rng.randint(0, 3)):", "with contextlib.suppress(ZeroDivisionError):"),
]
TORCH_BLOCKS = ["if len(ids) > 1:", "if (p > 0.9).any():", "while (m[0] * 0).item() + rng.random() < 0.6:"]
EXITS = [
    *("if switch[0] == {at}: bump(s.y, 3.0); print('exit')", "if chosen == {at}: bump(s.y, 3.0)"),
    *("if chosen == {at}: return a, v", "if switch[0] == {at}: raise KeyError(b)", "1.0 / (chosen - {at})"),
]
RESULTS = ["None", "a, b", "v, s.n", "w", "z, w", "{'t': s.t}"]
TORCH_RESULTS = ["p, q", "p[1:], p, ids", "s.u", "m[:4], m.sum()"]

HELPERS = """
def halve(x):
    return x / 2 if x > 1 else x

def measure(s):
    scratch = wp.clone(s.x)
    number = value(s.y)
    wp.launch(add_array, 2, [s.sums, scratch])
    return number

def spread(s, w):
    for size in range(100_000, 500_000, 60_000):
        level = wp.full(size, 2.0)
        wp.launch(add_array, 2, [w, level])
"""
_START = """a, b, v, w, z, big = 1.0, 2.0, s.start.copy(), wp.zeros(2), wp.ones(2), wp.zeros(2)
seen, switch = s.start, s.switch.numpy()
chosen = int(switch[0])""".splitlines()
_TORCH_START = "p, q, ids, m = action * 2, action.cos(), (action > 0.5).nonzero()[:, 0], action.repeat(256)"
_END = "wp.launch(add_array, 2, [s.sums, w]); s.log['seen'] = float(seen[0])"


class Program(NamedTuple):
    source: str
    exits: int
    verifies: bool
    has_company: bool
    """A second thread works beside it."""


def program(seed, with_torch):
    draw = random.Random(seed)
    # Each program has a few kinds of line, so that those meet each other often.
    kinds = [
        PLAIN,
        *draw.sample([TEMPORARIES, TEMPORARIES, VIEWS, EDGES], draw.randint(1, 2)),
        *[TORCH] * 2 * with_torch,
    ]
    lines, exits = [*_START, *[_TORCH_START] * with_torch], 0

    def write(indent, depth):
        nonlocal exits
        is_block = depth < 2 and draw.random() < 0.25
        form = draw.choice(BLOCKS + TORCH_BLOCKS * with_torch if is_block else draw.choice(kinds))
        lines.append(indent + form.format(draw.choice(NUMBERS), draw.choice(NUMBERS)))
        for _ in range(draw.randint(1, 3) * is_block):
            write(indent + " ", depth + 1)
        if draw.random() < (0.3 if depth else 0.7):
            exits += 1
            lines.append(indent + draw.choice(EXITS).format(at=exits))

    for _ in range(draw.randint(3, 9)):
        write("", 0)
    lines += [_END, f"return {draw.choice(RESULTS + TORCH_RESULTS * with_torch)}"]
    source = "def step(s, action):\n" + "".join(f" {line}\n" for line in lines)
    return Program(source, exits, draw.random() < 0.3, draw.random() < 0.2)
