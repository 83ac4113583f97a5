"""How the main program of each of Warp's examples drives it. A recipe takes the module, and gives object and step."""

import inspect
import math

import warp as wp

PACKAGES = ("core", "optim")

LEFT_OUT = {
    "core.custom_allocator": "has no step: it allocates a few arrays, and launches nothing",
    "core.render_opengl": "needs a display",
    "core.spin_lock": "has no step: it is one self-check that keeps no state",
    "core.work_queue": "has no step: it is one self-check that keeps no state",
}
NEEDS_CUDA = {"core.alloc_tracker": "needs a CUDA driver, for pinned memory"}


def method(name="step", **arguments):
    """The usual case: a method of ``Example``, made so that it opens no window and writes no file."""

    def recipe(module):
        parameters = inspect.signature(module.Example).parameters
        quiet = {key: value for key, value in (("stage_path", None), ("headless", True)) if key in parameters}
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

    def train():
        example.forward()
        example.backward()
        example.optimizer.step([example.vx_arrays[0].grad.flatten(), example.vy_arrays[0].grad.flatten()])
        example.tape.zero()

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
