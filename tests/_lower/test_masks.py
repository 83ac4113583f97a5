"""Rows that a mask picks are computed for all rows in a graph, if nothing depends on their number."""

import warnings
from types import SimpleNamespace

import pytest
from support import paths_of, segments_of, twins

import graphcap

pytest.importorskip("torch")
ROWS = 12


def chain(x):
    return (x * 2 + 1).abs() - x


def around(torch, device, work, calls=40, **options):
    """Hold a step that has ``work`` between two chains against its twin. Some calls pick no row, one, or all."""

    def make():
        where = str(device)
        s = SimpleNamespace(a=torch.randn(ROWS, 3, device=where), b=torch.randn(ROWS, 3, device=where), log=[])
        s.v, s.cube = torch.randn(ROWS, device=where), torch.randn(ROWS, 3, 4, device=where)
        s.long, s.count = torch.randn(2 * ROWS, device=where), torch.zeros(ROWS, dtype=torch.int32, device=where)
        s.flag, s.number = torch.zeros(ROWS, dtype=torch.bool, device=where), 0

        def step(rank, limit):
            s.b.copy_(chain(s.b).sin())
            result = work(torch, s, rank < limit)
            return chain(s.a + s.v[:, None]), result

        def call(step, number):
            s.number, limit = number, torch.tensor((3, 3, 5, 0, 1, ROWS, 7)[number % 7], device=where)
            return step(torch.randperm(ROWS, device=where), limit)

        return step, call, s

    return twins(make, calls, last=10, **options)


def waits_of(stage):
    return sum(getattr(path.statements[at], "reads_back", False) for path in paths_of(stage) for at in path.span)


def fills(torch, s, mask):
    ids = mask.nonzero(as_tuple=False).flatten()
    s.a[ids, :] = 0.0
    s.v[ids] = -0.0


def computes(torch, s, mask):
    ids = torch.nonzero(mask).squeeze(-1)
    s.a[ids, 2] = torch.clip(0.5 * s.v[ids] + s.b[ids, 0], min=-0.3, max=0.4)


def counts(torch, s, mask):
    s.count[mask.nonzero()[:, 0]] += 1


def broadcasts(torch, s, mask):
    (ids,) = torch.where(mask)
    s.a[ids] = s.b[ids] * s.v[ids][:, None] + s.cube[0, :, 0]
    s.cube[ids, :, 1:3] = s.b[1, :2]


def indexes_by_the_tuple(torch, s, mask):
    ids = mask.nonzero(as_tuple=True)
    s.v[ids] = s.v[ids] * 0.5


def copies_by_the_mask(torch, s, mask):
    s.a[mask] = s.b[mask]


def scales_by_a_mask_of_elements(torch, s, mask):
    s.cube[(s.b > 0) & mask[:, None]] *= -0.5


def changes_its_mask(torch, s, mask):
    s.flag.copy_(mask)
    ids = s.flag.nonzero().flatten()
    s.flag[ids] = False
    s.v[ids] += 1.0


def leaves_nans_alone(torch, s, mask):
    ids = mask.nonzero().flatten()
    s.v.copy_(torch.where(mask, s.v.abs(), -1.0))
    s.a[ids, 0] = s.v[ids].sqrt()


@pytest.mark.parametrize(
    "work",
    [
        fills,
        computes,
        counts,
        broadcasts,
        indexes_by_the_tuple,
        copies_by_the_mask,
        scales_by_a_mask_of_elements,
        changes_its_mask,
        leaves_nans_alone,
    ],
)
@pytest.mark.parametrize("mode", ["enable_grad", "inference_mode"])
def test_one_graph_serves_any_number_of_rows(torch, device, work, mode):
    with getattr(torch, mode)():
        stage = around(torch, device, work)
    (segment,) = segments_of(stage)
    assert (len(segment.graphs), segment.share, waits_of(stage)) == (1, 1, 0)
    assert "waits for the device" not in str(graphcap.explain(stage))


def returns_them(torch, s, mask):
    ids = mask.nonzero().flatten()
    s.v[ids] = 0.0
    return ids


def keeps_them(torch, s, mask):
    s.picked = s.b[mask] * 2
    s.a[mask] = s.picked


def counts_them(torch, s, mask):
    ids = mask.nonzero().flatten()
    s.v[ids] = 0.0
    return len(ids)


def draws(torch, s, mask):
    ids = mask.nonzero().flatten()
    s.v[ids] = s.v[ids].uniform_() + torch.rand_like(s.v[ids])


def mixes_rows(torch, s, mask):
    ids = mask.nonzero().flatten()
    s.v[ids] = s.v[ids].flip(0)


def slices_rows(torch, s, mask):
    ids = mask.nonzero().flatten()
    s.v[ids[:2]] = 0.5


def computes_with_indices(torch, s, mask):
    ids = mask.nonzero().flatten()
    s.v[ids] = s.v[ids] + ids


def takes_from_a_longer_tensor(torch, s, mask):
    ids = mask.nonzero().flatten()
    s.v[ids] = s.long[ids]


def indexes_columns(torch, s, mask):
    ids = mask.nonzero().flatten()
    s.a.t()[:, ids] = 0.25


def moves_rows(torch, s, mask):
    s.a[mask.roll(1)] = s.b[mask]


def moves_its_mask(torch, s, mask):
    rows = s.b[mask]
    mask.copy_(mask.roll(1))
    s.a[mask] = rows


def writes_overlapping_rows(torch, s, mask):
    s.long.unfold(0, 2, 1)[:ROWS][mask.nonzero().flatten()] = 0.5


def three_of(s):
    return (s.b[:, 0].argsort() < 3).nonzero().flatten()


def stores_as_many_values_as_rows(torch, s, mask):
    s.v[three_of(s)] = s.long[:3]


def stores_as_many_rows_as_columns(torch, s, mask):
    ids = three_of(s)
    s.a[ids] = s.v[ids]


def uses_them_in_one_arm(torch, s, mask):
    ids = mask.nonzero().flatten()
    s.v[ids] = 0.0
    if (mask.sum() == 1).item():
        return ids + 1
    return None


@pytest.mark.parametrize(
    "work",
    [
        returns_them,
        keeps_them,
        counts_them,
        draws,
        mixes_rows,
        slices_rows,
        computes_with_indices,
        takes_from_a_longer_tensor,
        indexes_columns,
        moves_rows,
        moves_its_mask,
        writes_overlapping_rows,
        stores_as_many_values_as_rows,
        stores_as_many_rows_as_columns,
        uses_them_in_one_arm,
    ],
)
def test_the_host_waits_where_the_rows_themselves_matter(torch, device, work):
    stage = around(torch, device, work, calls=60)
    assert any(segment.graphs for segment in segments_of(stage))
    assert "watcher" not in "".join(
        call.statement.source for s in segments_of(stage) for call in s.facts.calls.values()
    )


def test_a_script_may_look_at_the_number_of_rows(torch, device):
    if not hasattr(torch.jit, "script"):
        pytest.skip("needs TorchScript")

    def scaled(x):
        return x * x.size(0)

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        scripted = torch.jit.script(scaled)

    def work(torch, s, mask):
        s.a[mask] = scripted(s.b[mask])

    assert waits_of(around(torch, device, work)) > 0


@pytest.mark.parametrize("verifies", [False, True])
def test_a_side_exit_after_the_graph_does_without_the_indices(torch, device, verifies):
    def work(torch, s, mask):
        ids = mask.nonzero().flatten()
        s.a[ids] = s.b[ids] + 1
        s.count += 1
        if (s.count % 9 == 0).all():
            return s.a.sum()
        return None

    if verifies:
        with graphcap.verify():
            stage = around(torch, device, work)
    else:
        stage = around(torch, device, work)
    first = segments_of(stage)[0]
    assert (len(paths_of(stage)), len(first.graphs), waits_of(stage)) == (2, 1, 1)
    assert first.share == 1
