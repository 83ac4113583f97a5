import gc
import html
import random
import re
import shutil
import types
import weakref
from xml.etree import ElementTree

import pytest
import warp as wp
from support import (
    add,
    add_array,
    add_while_below,
    assert_modes,
    bump,
    flag,
    full,
    keep_python,
    needs_dot,
    plus_one,
    repeat,
    zeros,
)

import graphcap
from graphcap._report import outline
from graphcap._report.draw import draw
from graphcap._report.stats import select

AWKWARD = ['say "hi"', "ends with \\", 'both \\"', r"\N \l \n", "<b>bold</b>", "<", "a &amp; b", "{x|y}", "a:b", "é"]


class Sim:
    def __init__(self):
        self.cur, self.nxt, self.gain, self.dt, self.frame, self.unread = zeros(), zeros(), full(1), 0.5, 0, 7

    @graphcap.captured
    def step(self):
        wp.launch(add_array, 1, [self.cur, self.gain])
        bump(self.cur, self.dt)

    @graphcap.captured
    def swap(self):
        wp.launch(plus_one, 1, [self.cur, self.nxt])
        self.cur, self.nxt = self.nxt, self.cur
        self.frame += 1


def text_of(step):
    return str(graphcap.explain(step))


def texts_in(svg):
    return [element.text for element in ElementTree.fromstring(svg).iter("{http://www.w3.org/2000/svg}text")]


def fork(a, b):
    for _ in range(3):
        bump(a)
    wp.launch(plus_one, 1, [b, b])


@graphcap.bounded_loop(20, active="active")
def count_to_three(x, active):
    wp.launch(add_while_below, 1, [x, 3.0, active])


def solve(x, active):
    x.zero_()
    active.fill_(1)
    count_to_three(x, active)
    bump(x)


def test_the_state_is_listed_and_code_is_only_counted(device):
    sim = Sim()
    repeat(sim.step, 5)
    text = text_of(sim.step)
    assert "Mode: replay" in text
    assert "Capture class: STATIC" in text
    assert "Calls: 5 (1 eager, 1 captured, 3 replayed, 0 followed)" in text
    assert re.search(r"self\.dt: 0\.5 \(test_explain\.py:\d+\)", text)
    assert "self.gain: an array of shape (1,)" in text
    assert re.search(r"\d+ checks of modules, functions, classes", text)
    assert "unread" not in text
    assert "function bump" not in text


def test_much_state_is_summed_up_by_owner(device):
    model = types.SimpleNamespace(**{f"field{i}": zeros() for i in range(50)})

    @graphcap.captured
    def step(model):
        for i in range(50):
            bump(getattr(model, f"field{i}"))

    repeat(step, 3, model)
    explanation = graphcap.explain(step)
    assert "model: 50 arrays" in str(explanation)
    assert "field49" not in str(explanation)
    assert any(line.startswith("model.field49: an array") for line in explanation.guarded)


def test_writes_and_both_states_of_a_swap_are_shown(device):
    sim = Sim()
    repeat(sim.swap, 8)
    explanation = graphcap.explain(sim.swap)
    assert re.search(r"A replay writes:\s+self\.cur\s+self\.nxt\s+self\.frame", str(explanation))
    assert "Graph 1, replayed" in str(explanation)
    assert "The step rebinds this itself" in str(explanation)
    assert "plus_one" in explanation.dot(1)
    with pytest.raises(IndexError, match="has no graph 2"):
        explanation.dot(2)


@pytest.mark.filterwarnings("ignore::graphcap.RecaptureWarning")
def test_a_miss_has_its_path_values_line_and_fix(device):
    sim = Sim()
    repeat(sim.step, 4)
    sim.dt = 0.25
    repeat(sim.step, 4)
    old, sim.gain = sim.gain, full(2)
    repeat(sim.step, 4)
    text = text_of(sim.step)
    assert re.search(r"self\.dt was 0\.5 and is 0\.25 \(test_explain\.py:\d+ reads it\)\. .*as a variable", text)
    assert re.search(rf"self\.gain was .*{old.ptr:#x} and is .*{sim.gain.ptr:#x} .*\.assign\(", text)


def test_a_loop_has_its_lowering_and_why(device):
    step = graphcap.captured(solve)
    repeat(step, 3, zeros(), flag())
    explanation = graphcap.explain(step)
    assert "at most 20 iterations: lowered to 'while' because its body takes no iteration number" in str(explanation)
    assert "Capture class: BOUNDED" in str(explanation)
    assert re.search(r"subgraph cluster_\w+ \{[^}]*while[^}]*add_while_below", explanation.dot())


def test_the_cpu_shows_dependencies_and_says_that_it_runs_in_order():
    step = graphcap.captured(fork)
    with wp.ScopedDevice("cpu"):
        repeat(step, 3, zeros(), zeros())
    explanation = graphcap.explain(step)
    assert "Ops: 4" in str(explanation)
    assert "the CPU runs the ops in order" in str(explanation)
    assert re.search(r"Critical path, 3 nodes:\s+add x3", str(explanation))
    assert re.findall(r"(n_\d) -> (n_\d)", explanation.dot()) == [("n_0", "n_1"), ("n_1", "n_2")]
    marked = [line.split()[0] for line in explanation.dot().splitlines() if "#ffedd5" in line]
    assert marked == ["n_0", "n_1", "n_2"]


def test_a_gpu_shows_its_layouts_and_their_times(cuda):
    step, arrays = graphcap.captured(fork), (zeros(), zeros())
    repeat(step, 3, *arrays)
    assert "2 layouts are being timed" in text_of(step)
    for _ in range(40):
        step(*arrays)
        wp.synchronize_device()
    text = text_of(step)
    assert re.search(r"one chain: [\d,.]+ us", text)
    assert re.search(r"branches, 3 of 4 nodes deep: [\d,.]+ us", text)
    assert text.count("(chosen)") == 1


def test_merged_moves_and_race_times_are_outlined():
    @graphcap.captured
    def step(a, b):
        a.zero_()
        b.zero_()
        fork(a, b)

    with wp.ScopedDevice("cpu"):
        repeat(step, 3, zeros(), zeros())
    (entry,) = select(step)[0].caches[0].states.all()
    (graph,) = entry.plan.paths[0].programs[0].graphs
    graph.layouts, graph.chosen = outline.layout.candidates(graph.ops), 1
    graph.driver, graph.times = object(), [9e-6, 7e-6]
    text = text_of(step)
    assert "Ops: 6, in 5 nodes" in text
    assert "fill x2 > add x3" in text
    assert re.search(r"one chain: 9\.0 us\s+branches, 4 of 5 nodes deep: 7\.0 us \(chosen\)", text)


def test_a_barrier_has_its_cause(device):
    @graphcap.captured
    def step(x, sums):
        bump(x)
        wp.utils.array_scan(x, sums)

    repeat(step, 3, zeros(8), zeros(8))
    assert re.search(r"Barriers:\s+array_scan\w* \(test_explain\.py:\d+\) may write any memory", text_of(step))


def test_a_followed_stage_shows_its_read_backs_and_graphs(device):
    @graphcap.captured
    def step(x):
        keep_python()
        bump(x, random.random())
        x.numpy()
        wp.launch(plus_one, 1, [x, x])

    repeat(step, 8, zeros())
    explanation = graphcap.explain(step)
    text = str(explanation)
    assert "Mode: follow" in text
    assert f"Reason: {graphcap.stats(step).reason}" in text
    assert re.search(r"\[read-back\] host call: numpy\s+at test_explain\.py:\d+", text)
    assert text.count(" of a followed call") == 2
    assert "plus_one" in explanation.dot(0) + explanation.dot(1)


def test_ops_between_graphs_are_parts_of_their_own(device):
    grid, points = wp.HashGrid(4, 4, 4), wp.zeros(8, dtype=wp.vec3)

    @graphcap.captured
    def step(x):
        bump(x)
        grid.build(points, 1.0)
        bump(x)

    repeat(step, 3, zeros())
    explanation = graphcap.explain(step)
    assert re.search(r"Part 2, which a graph cannot hold:\s+hash_grid_update", str(explanation))
    assert explanation.dot().count("subgraph cluster_part") == 3


def test_a_stage_without_graphs_says_why():
    step = graphcap.captured(enabled=False)(bump)
    assert "never called" in text_of(step)
    step(zeros())
    assert re.search(r"Mode: eager\s+Reason: it is disabled", text_of(step))
    assert "has no graph: it is disabled" in graphcap.explain(step).dot()


def test_only_the_busiest_instances_are_shown():
    class Many:
        @graphcap.captured(stage="many")
        def step(self, x):
            bump(x)

    instances, x = [Many() for _ in range(6)], zeros()
    for calls, instance in enumerate(instances, 1):
        repeat(instance.step, calls, x)
    assert "Instance 1 of 6, 6 calls" in text_of("many")
    assert "And 2 more instances" in text_of("many")
    assert "Calls: 1 " in text_of(instances[0].step)
    assert_modes("many", eager=6, captures=5, replays=10)


def test_an_explanation_keeps_no_array_alive(device):
    sim = Sim()
    repeat(sim.step, 3)
    explanation, array = graphcap.explain(sim.step), weakref.ref(sim.gain)
    del sim
    gc.collect()
    assert array() is None
    assert "add_array" in explanation.dot()


def test_a_kernel_from_a_factory_goes_by_the_factory(device):
    def doubling():
        @wp.kernel(module="unique")
        def kernel(x: wp.array(dtype=float)):
            x[0] = 2.0 * x[0]

        return kernel

    made = doubling()
    step = graphcap.captured(lambda x: wp.launch(made, 1, [x]))
    repeat(step, 3, zeros())
    assert re.search(r"Critical path, 1 node:\s+doubling", text_of(step))


@pytest.mark.parametrize(("target", "error"), [(None, TypeError), (add, TypeError), ("no such stage", ValueError)])
def test_what_is_no_stage_is_refused(target, error):
    with pytest.raises(error, match="stage"):
        graphcap.explain(target)


@needs_dot
@pytest.mark.parametrize("name", AWKWARD)
def test_names_stay_text(name):
    node = outline.Box(name, "", 1, (), True, False, None, ())
    svg = draw(name, [outline.Outline((node,), True, "one chain")]).pipe(format="svg", encoding="utf-8")
    assert texts_in(svg).count(name) == 2


@needs_dot
@pytest.mark.parametrize("lowering", ["while", "if"])
def test_conditionals_are_drawn_without_complaint(device, lowering, capfd):
    step = graphcap.captured(solve)
    with graphcap.lowering(lowering):
        repeat(step, 3, zeros(), flag())
    capfd.readouterr()
    assert {"add", "add_while_below"} <= set(texts_in(graphcap.explain(step).svg()))
    assert capfd.readouterr().err == ""


def test_a_notebook_gets_the_text_and_the_picture_if_there_can_be_one(monkeypatch):
    step = graphcap.captured(stage="<i>&")(bump)
    repeat(step, 3, zeros())
    explanation = graphcap.explain(step)
    assert ("<svg" in explanation._repr_html_()) == (shutil.which("dot") is not None)
    assert "<i>" not in explanation._repr_html_()
    monkeypatch.setenv("PATH", "")
    assert explanation._repr_html_() == f"<pre>{html.escape(str(explanation))}</pre>"
