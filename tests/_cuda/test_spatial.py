"""Hash grids, meshes and trees that a step updates, and that the program changes between its calls."""

import numpy as np
import pytest
import warp as wp
from support import twins

from graphcap._report.stats import select

Points = wp.array(dtype=wp.vec3)


@wp.kernel(enable_backward=False)
def drift(points: Points):
    points[wp.tid()] += wp.vec3(0.01 * float(wp.tid() % 7), 0.0, 0.0)


@wp.kernel(enable_backward=False)
def count_near(grid: wp.uint64, points: Points, radius: float, counts: wp.array(dtype=int)):
    for other in wp.hash_grid_query(grid, points[wp.tid()], radius):
        if wp.length(points[other] - points[wp.tid()]) < radius:
            counts[wp.tid()] += 1


@wp.kernel(enable_backward=False)
def count_in_mesh(mesh: wp.uint64, counts: wp.array(dtype=int)):
    low = wp.vec3(0.25 * float(wp.tid()), -9.0, -9.0)
    for _face in wp.mesh_query_aabb(mesh, low, low + wp.vec3(0.25, 18.0, 18.0)):
        counts[wp.tid()] += 1


@wp.kernel(enable_backward=False)
def count_in_tree(tree: wp.uint64, counts: wp.array(dtype=int)):
    low, item = wp.vec3(0.25 * float(wp.tid()), -9.0, -9.0), int(0)  # noqa: UP018, RUF046
    query = wp.bvh_query_aabb(tree, low, low + wp.vec3(0.25, 18.0, 18.0))
    while wp.bvh_query_next(query, item):
        counts[wp.tid()] += 1


def scattered(count, seed=0):
    return wp.array(np.random.default_rng(seed).uniform(0, 4, (count, 3)), dtype=wp.vec3)


def between_graphs(step):
    """How many ops a replay launches one by one."""
    program = select(step)[0].caches[0].states.all()[-1].plan.paths[0].programs[0]
    return sum(len(part.ops) for part in program.parts if part not in program.graphs)


def test_only_the_first_build_of_each_grid_stands_between_graphs(device):
    def make():
        points, counts = scattered(64), wp.zeros(64, dtype=int)
        grids = wp.HashGrid(8, 8, 8), wp.HashGrid(16, 4, 4)

        def step():
            for substep in range(4):
                for index, grid in enumerate(grids):
                    wp.launch(drift, 64, [points])
                    grid.build(points, radius := 0.5 + index + substep / 4)
                    wp.launch(count_near, 64, [grid.id, points, radius, counts])

        def call(step, number):
            if number % 9 == 5:  # their buffers move
                grids[0].build(scattered(100 << number // 9), 1.0)
                grids[1].reserve(100 << number // 9)
            step()

        return step, call, [counts]

    assert between_graphs(twins(make, 40, last=35)) == (2 if device.is_cuda else 8)


def test_a_mesh_that_is_given_other_points_between_calls(device):
    def make():
        mesh = wp.Mesh(scattered(30), wp.array(np.arange(30), dtype=int))
        counts, moved = wp.zeros(32, dtype=int), mesh.points

        def step():
            wp.launch(drift, 30, [moved])
            mesh.refit()
            wp.launch(count_in_mesh, 32, [mesh.id, counts])

        def call(step, number):
            if number % 7 == 6:
                mesh.points = scattered(30, number) if number % 2 else moved
            step()

        return step, call, [counts]

    assert between_graphs(twins(make, 40, last=35)) == (0 if device.is_cuda else 1)


@pytest.mark.parametrize("constructor", ["sah", "cubql"])
def test_a_tree_that_is_refitted_and_rebuilt(device, constructor):
    def make():
        points, counts = scattered(40), wp.zeros(32, dtype=int)
        tree = wp.Bvh(points, points, constructor)

        def step():
            for update in (tree.refit, tree.rebuild, tree.refit):
                wp.launch(drift, 40, [points])
                update()
                wp.launch(count_in_tree, 32, [tree.id, counts])

        def call(step, number):
            if number % 5 == 4:
                tree.rebuild()
            step()

        return step, call, [counts]

    is_held = device.is_cuda and constructor != "cubql"
    assert between_graphs(twins(make, 30, last=25)) == (0 if is_held else 3)
