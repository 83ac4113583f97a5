"""``graphcap run --suggest``, whose advice is tested by following it."""

import re
import subprocess

import pytest


def rows(done):
    """The calls and the launches a call, by target."""
    found = re.findall(r"^ *([\d,]+) +([\d,]+) +[\d.,]+ [mµ]?s +\d+% +--capture (.+)$", done.stdout, re.MULTILINE)
    return {target.strip("'"): (int(calls), int(launches)) for calls, launches, target in found}


def follow(done, folder):
    command = done.stdout.splitlines()[-1]
    return subprocess.run(command, shell=True, cwd=folder, capture_output=True, text=True, check=False)


SIM = """
    import warp as wp

    @wp.kernel
    def bump(x: wp.array(dtype=float)):
        x[wp.tid()] += 1.0

    class Sim:
        def __init__(self):
            self.x, self.y = wp.zeros(4), wp.zeros(4)
            self.command = wp.launch(bump, dim=4, inputs=[self.x], record_cmd=True)

        def substep(self):
            wp.launch(bump, dim=4, inputs=[self.x])

        def step(self):
            [self.substep() for _ in range(3)]
            self.command.launch()
            self.y.zero_()
            self.y.assign(self.x)
"""


@pytest.mark.parametrize(("command", "ending", "code"), [(["[b] it's.py"], "1 / 0", 1), (["-m", "app"], "", 0)])
def test_the_suggested_command_replays(write, graphcap_run, tmp_path, command, ending, code):
    script = f"""
        import sys, threading, time
        from sim import Sim

        def clear(sim):
            sim.y.fill_(2.0)

        def frame(sim):
            sim.step()
            time.sleep(0.02)

        def main():
            sim = Sim()
            for _ in range(10):
                frame(sim)
            thread = threading.Thread(target=lambda: [clear(sim) for _ in range(6)])
            thread.start(), thread.join()
            print(sys.argv[1:], sim.x.numpy())

        main()
        {ending}
    """
    write({"sim.py": SIM, "app.py": script, "[b] it's.py": script})
    done = graphcap_run("--suggest", *command, "[/red] $HOME", "--verify")
    assert done.returncode == code
    assert "graphcap" not in done.stderr.replace(str(tmp_path), "")
    assert rows(done) == {"sim:Sim.step": (10, 6), "__main__:clear": (6, 1)}
    followed = follow(done, tmp_path)
    assert followed.returncode == code
    assert "['[/red] $HOME', '--verify'] [40. 40. 40. 40.]" in followed.stdout
    assert re.search(r"^Sim.step +10 +3 +1 +6 ", followed.stdout, re.MULTILINE)
    assert re.search(r"^clear +6 +3 +1 +2 ", followed.stdout, re.MULTILINE)


def test_a_module_that_the_program_runs_as_main_is_named(write, graphcap_run, tmp_path):
    sim = SIM + "\n    sim = Sim()\n    for _ in range(5): sim.step()"
    write({"sim.py": sim, "main.py": "import runpy\nrunpy.run_module('sim', run_name='__main__')"})
    done = graphcap_run("--suggest", "main.py")
    assert rows(done) == {"sim:Sim.step": (5, 6)}
    assert re.search(r"^Sim.step +5 +3 +1 +1 ", follow(done, tmp_path).stdout, re.MULTILINE)


def test_what_cannot_be_named_is_explained_after_ctrl_c(write, graphcap_run):
    script = """\
        import signal, graphcap, runpy, warp as wp
        x, large = wp.zeros(1), wp.zeros(2**21, dtype=wp.uint8)
        def main():
            def local(): x.zero_()
            for _ in range(10): local()
        @graphcap.captured
        def own(): x.zero_()
        def big(): large.zero_()
        by_path = runpy.run_path("other.py")["by_path"]
        main()
        for _ in range(10):
            x.zero_()
            own(), big(), by_path(x)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        signal.raise_signal(signal.SIGINT)
    """
    write({"main.py": script, "other.py": "def by_path(x): x.zero_()"})
    done = graphcap_run("--suggest", "main.py")
    assert done.returncode == 130
    for said in (
        r"graphcap has nothing to suggest\.",
        r"own \(main.py:6\) is a stage already",
        r"main.<locals>.local \(main.py:4\).* Write @graphcap.captured above it",
        r"by_path \(other.py:1\).* not imported by name",
        r"main.py:12 launches in a loop at module level.* Move the loop's body into a function",
        r"big \(main.py:8\).* graphs gain little",
    ):
        assert re.search(said, done.stdout)


def test_a_program_without_device_work_is_told_so(write, graphcap_run):
    write({"main.py": "def f(): ...\nfor _ in range(100): f()"})
    done = graphcap_run("--suggest", "main.py")
    assert done.stdout.strip() == "graphcap has nothing to suggest. The program launched no device work."


def test_torchs_ops_backward_passes_and_optimiser_steps_count(write, graphcap_run):
    pytest.importorskip("torch")
    script = """
        import torch
        model, x = torch.nn.Linear(2, 2), torch.ones(2)
        optimiser = torch.optim.SGD(model.parameters(), lr=0.1)
        def operators(): return (x.view(1, 2) + 1) * 2
        def backward(loss): loss.backward()
        @torch.no_grad()
        def update(): optimiser.step()
        for _ in range(5):
            backward(model(operators()).sum()), update()
    """
    write({"main.py": script})
    found = rows(graphcap_run("--suggest", "main.py"))
    assert found.pop("__main__:backward")[1] > 3
    assert found == {"__main__:operators": (5, 2), "__main__:update": (5, 2)}


def test_what_would_not_replay_is_not_suggested_and_its_advice_works(write, graphcap_run, tmp_path):
    script = """
        import ctypes
        from sim import Sim

        libc = ctypes.CDLL(None)

        def frame(sim):
            sim.step()
            libc.abs(1)

        sim = Sim()
        for _ in range(10):
            frame(sim)
        print(sim.x.numpy())
    """
    write({"sim.py": SIM, "main.py": script})
    done = graphcap_run("--suggest", "main.py")
    assert "[40. 40. 40. 40.]" in done.stdout
    assert rows(done).keys() == {"sim:Sim.step"}
    (advice,) = re.findall(r"but (--capture \S+) would not replay: it calls .* add (--host [\w.]+),", done.stdout)
    followed = graphcap_run(*" ".join(advice).split(), "--verify", "main.py")
    assert "Verified frame: 6 replayed calls" in followed.stdout


def test_methods_of_short_lived_objects_and_set_up_are_not_suggested(write, graphcap_run):
    script = """
        from sim import Sim

        class Outer:
            def run(self, sim):
                inner = Inner()
                inner.me = inner  # so that it outlives the call
                inner.run(sim)
                inner.run(sim)

        class Inner:
            def run(self, sim):
                sim.substep()
                for _ in range(2):
                    sim.y.zero_()

        def build(sim):
            sim.y.fill_(1.0)

        sim = Sim()
        for _ in range(5):
            build(sim)
        for _ in range(14):
            Outer().run(sim)
    """
    write({"sim.py": SIM, "main.py": script})
    done = graphcap_run("--suggest", "main.py")
    assert "graphcap has nothing to suggest." in done.stdout
    assert "--capture __main__:Outer.run would not replay: its objects get too few calls" in done.stdout
    assert "of all launches: Sim.substep." in done.stdout


@pytest.mark.parametrize("is_a_pool", [False, True])
def test_objects_that_replace_each_other_are_told_from_a_pool(write, graphcap_run, is_a_pool):
    script = f"""
        from sim import Sim

        class Solver:
            def advance(self):
                sim.step()

        sim, solvers = Sim(), [Solver() for _ in range(8)]
        for number in range(64):
            solvers[number % 8 if {is_a_pool} else number // 8].advance()
    """
    write({"sim.py": SIM, "main.py": script})
    expected = "__main__:Solver.advance" if is_a_pool else "sim:Sim.step"
    assert rows(graphcap_run("--suggest", "main.py")).keys() == {expected}


def test_a_method_that_the_program_holds_bound_is_judged_by_its_callees(write, graphcap_run):
    script = """
        import sys
        from sim import Sim

        def checked(sim):
            sim.step()
            sys._getframe()

        class Runner:
            def run(self, sim):
                checked(sim)

        sim, run = Sim(), Runner().run
        for _ in range(10):
            run(sim)
    """
    write({"sim.py": SIM, "main.py": script})
    done = graphcap_run("--suggest", "main.py")
    assert rows(done).keys() == {"sim:Sim.step"}
    assert "--capture __main__:Runner.run would not replay: it calls sys._getframe()" in done.stdout


def test_an_inherited_method_is_tried_on_each_class_from_its_outermost_call(write, graphcap_run):
    script = """
        import sys
        from sim import Sim

        class Module:
            def __call__(self):
                self.forward()

        class Layer(Module):
            def forward(self):
                sim.step()

        class Loss(Module):
            def forward(self):
                inner()
                sys._getframe()

        sim, layer, inner, loss = Sim(), Layer(), Layer(), Loss()
        for _ in range(12):
            layer()
            loss()
    """
    write({"sim.py": SIM, "main.py": script})
    done = graphcap_run("--suggest", "main.py")
    assert rows(done).keys() == {"__main__:Layer.forward"}
    assert "--capture __main__:Module.__call__ would not replay: it calls sys._getframe()" in done.stdout
    assert "FallbackWarning" not in done.stderr
