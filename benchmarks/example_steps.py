"""The examples of Warp and Newton, and how each is driven. A recipe takes the module, and gives object and step."""

import importlib.util
import inspect
import math
from pathlib import Path
from unittest import mock

import warp as wp
from example_source import Stop, launch, load, source_of

LEFT_OUT = {
    "core.custom_allocator": "has no step: it allocates a few arrays, and launches nothing",
    "core.render_opengl": "needs a display",
    "core.spin_lock": "has no step: it is one self-check that keeps no state",
    "fem.cantilever_topology_optimization": "has no step",
    "fem.diffusion_mgpu": "is for several GPUs",
    "newton.basic_viewer": "only draws",
    "newton.recording": "has no step",
    "newton.replay_viewer": "only draws",
    "core.work_queue": "has no step: it is one self-check that keeps no state",
}
NEEDS_CUDA = {"core.alloc_tracker": "needs a CUDA driver, for pinned memory"}
RECORD_ONCE = ("optim.navier_stokes_perturbation",)
"""Their blocks add to a tape that is made outside, so cannot be repeated. They run with ``use_cuda_graph`` off."""


def method(name="step", **arguments):
    """The usual case: a method of ``Example``, made so that it opens no window and writes no file."""

    def recipe(module):
        parameters = inspect.signature(module.Example).parameters
        quiet = {
            key: value
            for key, value in (("stage_path", None), ("headless", True), ("quiet", True))
            if key in parameters
        }
        example = module.Example(**quiet, **arguments)
        return example, getattr(example, name)

    return recipe


def particles(module):
    sim = module.ParticleSim(200_000, wp.get_device())
    return sim, sim.step


def inverse_rendering(module):
    reference = module.Example(height=128)
    reference.ray_cast()
    turned = [0.0, math.sin(math.pi / 12), 0.0, math.cos(math.pi / 12)]
    example = module.Example(height=128, rot_array=turned)
    wp.copy(example.target_pixels, reference.pixels)
    return example, example.step


def checkpointed_training(module):
    """Its ``step`` is a piece of the forward pass. What the main program repeats is one iteration of training."""
    example = module.Example(sim_steps=4, pressure_iterations=10, segment_size=2)

    def run(graph, plain):
        launch(graph) if graph else plain()

    def train():
        run(example.forward_graph, example.forward)
        run(example.backward_graph, example.backward)
        example.optimizer.step([example.vx_arrays[0].grad.flatten(), example.vy_arrays[0].grad.flatten()])
        run(example.zero_tape_graph, example.tape.zero)

    return example, train


RECIPES = {
    "core.alloc_tracker": particles,
    "core.raycast": method("render", height=256, width=256),
    "core.raymarch": method("render", height=256, width=512),
    "optim.diffray": inverse_rendering,
    "optim.fluid_checkpoint": checkpointed_training,
    "optim.fluid_checkpoint_custom_backward": checkpointed_training,
    "optim.implicit_projection": method("run"),
    "optim.navier_stokes_perturbation": method(spin_up_steps=4, lead_steps=4),
    "optim.quat_shape_align": method("fit"),
}
"""Every other example is ``method()``. Sizes are set only through the examples' own parameters."""


def discover():
    """By names such as ``core.fluid`` and ``newton.basic_shapes``: the modules."""
    found = {}
    for package, folders in (("warp", ("core", "optim", "fem")), ("newton", ("*",))):
        if (spec := importlib.util.find_spec(package)) is not None:
            for path in (p for f in folders for p in Path(spec.origin).parent.glob(f"examples/{f}/example_*.py")):
                family = package if package == "newton" else path.parent.name
                found[f"{family}.{path.stem.removeprefix('example_')}"] = (
                    f"{package}.examples.{path.parent.name}.{path.stem}"
                )
    return dict(sorted(found.items()))


def reason_to_leave_out(name):
    if name in NEEDS_CUDA and not wp.is_cuda_available():
        return NEEDS_CUDA[name]
    downloads = any(call in source_of(discover()[name]) for call in ("download_asset", "download_external_git"))
    return LEFT_OUT.get(name, "needs a download" if downloads else None)


def maker(name, blocks):
    """A function that makes the example and its step."""
    if not name.startswith("newton."):
        module = load(discover()[name], blocks)
        return lambda: RECIPES.get(name, method())(module)
    examples, viewer = map(importlib.import_module, ("newton.examples", "newton.viewer"))
    with mock.patch.object(examples, "init", side_effect=Stop) as init:
        module = load(discover()[name], blocks, as_main=True)
    (parser,) = (*init.call_args.args, *init.call_args.kwargs.values()) or (None,)

    def make():
        example = module.Example(viewer.ViewerNull(), examples.default_args(parser))
        return example, example.step

    return make
