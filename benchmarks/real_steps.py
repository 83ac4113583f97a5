"""Simulations built from third-party solvers, shared by the benchmarks and the tests.

Each has a plain ``step`` method that knows nothing of graphs, and ``arrays()``: what to compare.
"""

from pathlib import Path

import mujoco
import mujoco_warp
import newton
import warp as wp


class Humanoid:
    """MuJoCo Warp's humanoid, dropped from its first keyframe."""

    def __init__(self, nworld=1, solver="newton"):
        path = Path(mujoco_warp.__file__).parent / "test_data" / "humanoid" / "humanoid.xml"
        model = mujoco.MjModel.from_xml_path(str(path))
        model.opt.solver = getattr(mujoco.mjtSolver, f"mjSOL_{solver.upper()}")
        data = mujoco.MjData(model)
        mujoco.mj_resetDataKeyframe(model, data, 0)
        mujoco.mj_forward(model, data)
        self.m = mujoco_warp.put_model(model)
        self.d = mujoco_warp.put_data(model, data, nworld=nworld, nconmax=24, njmax=64)

    def step(self):
        mujoco_warp.step(self.m, self.d)

    def arrays(self):
        return {"qpos": self.d.qpos, "qvel": self.d.qvel, "time": self.d.time}


def quiet_humanoid(nworld=1):
    sim = Humanoid(nworld)
    sim.m.opt.warn_overflow = 0
    return sim


class NewtonSim:
    """The loop of Newton's own examples: clear forces, collide, solve, swap."""

    def __init__(self, model, solver, substeps):
        self.model, self.solver, self.substeps = model, solver, substeps
        self.state_0, self.state_1 = model.state(), model.state()
        self.control = model.control()
        self.pipeline = newton.CollisionPipeline(model)
        self.contacts = self.pipeline.contacts()
        self.dt = 1.0e-3
        if model.joint_count:
            newton.eval_fk(model, model.joint_q, model.joint_qd, self.state_0)

    def step(self):
        for _ in range(self.substeps):
            self.state_0.clear_forces()
            self.pipeline.collide(self.state_0, self.contacts)
            self.solver.step(self.state_0, self.state_1, self.control, self.contacts, self.dt)
            self.state_0, self.state_1 = self.state_1, self.state_0

    def arrays(self):
        names = ("body_q", "body_qd", "particle_q", "particle_qd")
        return {name: array for name in names if (array := getattr(self.state_0, name)) is not None}


def pendulum(solver="xpbd", substeps=4):
    """A chain of three links that swings above the ground."""
    builder = newton.ModelBuilder()
    parent, joints = -1, []
    for _ in range(3):
        link = builder.add_link()
        builder.add_shape_box(link, hx=0.5, hy=0.1, hz=0.1)
        anchor = wp.vec3(0.0, 0.0, 4.0) if parent < 0 else wp.vec3(0.6, 0.0, 0.0)
        joints.append(
            builder.add_joint_revolute(
                parent=parent,
                child=link,
                axis=wp.vec3(0.0, 1.0, 0.0),
                parent_xform=wp.transform(anchor, wp.quat_identity()),
                child_xform=wp.transform(wp.vec3(-0.6, 0.0, 0.0), wp.quat_identity()),
            )
        )
        parent = link
    builder.add_articulation(joints)
    builder.add_ground_plane()
    model = builder.finalize()
    solvers = {
        "xpbd": lambda: newton.solvers.SolverXPBD(model),
        "semi_implicit": lambda: newton.solvers.SolverSemiImplicit(model),
        "featherstone": lambda: newton.solvers.SolverFeatherstone(model, update_mass_matrix_interval=5),
    }
    return NewtonSim(model, solvers[solver](), substeps)


def cloth(substeps=4):
    """A square of XPBD cloth that hangs from one edge."""
    builder = newton.ModelBuilder()
    builder.add_cloth_grid(
        pos=wp.vec3(0.0, 0.0, 2.0),
        rot=wp.quat_identity(),
        vel=wp.vec3(),
        dim_x=8,
        dim_y=8,
        cell_x=0.1,
        cell_y=0.1,
        mass=0.1,
        fix_left=True,
        add_springs=True,
        spring_ke=1.0e3,
        spring_kd=1.0,
        particle_radius=0.03,
    )
    builder.add_ground_plane()
    model = builder.finalize()
    return NewtonSim(model, newton.solvers.SolverXPBD(model, iterations=4), substeps)
