"""Updates of TorchRL, skrl and Lightning, each decorated as its library ships it. See ``updates.py`` for the form."""

import time

import torch
from torch import nn
from torch.nn import functional
from updates import descend

import graphcap

_OBSERVATIONS, _ACTIONS = 48, 12


def torchrl_sac(setup):
    """Evaluates its two critics with ``vmap`` over a TensorDict of their weights."""
    from tensordict import TensorDict  # noqa: PLC0415
    from tensordict.nn import NormalParamExtractor, TensorDictModule  # noqa: PLC0415
    from torchrl import data, modules, objectives  # noqa: PLC0415

    cells, batch = setup.size([256, 256], [8]), setup.size(256, 8)
    spec = data.Bounded(-1, 1, (_ACTIONS,), device=setup.device)
    network = nn.Sequential(modules.MLP(_OBSERVATIONS, 2 * _ACTIONS, num_cells=cells), NormalParamExtractor())
    actor = modules.ProbabilisticActor(
        TensorDictModule(network.to(setup.device), ["observation"], ["loc", "scale"]),
        ["loc", "scale"],
        spec=spec,
        distribution_class=modules.TanhNormal,
        default_interaction_type="random",
    )
    critic = modules.MLP(_OBSERVATIONS + _ACTIONS, 1, num_cells=cells, device=setup.device)
    losses = objectives.SACLoss(actor, modules.ValueOperator(critic, ["observation", "action"]), action_spec=spec)
    losses.make_value_estimator(gamma=0.99)
    targets, optimiser = objectives.SoftUpdate(losses, eps=0.995), setup.adam(losses.parameters())

    @setup.wrap
    def update(transitions):
        terms = losses(transitions)
        loss = descend(optimiser, terms["loss_actor"] + terms["loss_qvalue"] + terms["loss_alpha"])
        targets.step()
        return loss

    def step(number):
        done, actions = setup.random(batch, 1) > 2, setup.random(batch, _ACTIONS).tanh()
        before, after = setup.random(2, batch, _OBSERVATIONS)
        outcome = {"observation": after, "reward": setup.random(batch, 1), "done": done, "terminated": done}
        transitions = TensorDict(observation=before, action=actions, next=outcome, batch_size=[batch])
        return torch.cat([update(transitions).view(1), transitions["td_error"]])

    return step


def _skrl_agent(setup, cls, roles, rows, **options):
    """Return an agent with this many rows of memory for each of its environments, and a function that adds one row."""
    import gymnasium  # noqa: PLC0415
    from skrl.memories.torch import RandomMemory  # noqa: PLC0415
    from skrl.utils.model_instantiators.torch import deterministic_model, gaussian_model  # noqa: PLC0415

    worlds, layers = setup.size(64, 4), setup.size([256, 256], [8])
    boxes = (gymnasium.spaces.Box(-1, 1, (size,)) for size in (_OBSERVATIONS, _ACTIONS))
    shared = dict(zip(("observation_space", "action_space"), boxes, strict=True), device=setup.device)

    def model(role):
        given = "concatenate([OBSERVATIONS, ACTIONS])" if "critic" in role else "OBSERVATIONS"
        network = [{"name": "net", "input": given, "layers": layers, "activations": "elu"}]
        make, output = (gaussian_model, "ACTIONS") if role == "policy" else (deterministic_model, "ONE")
        return make(**shared, network=network, output=output)

    memory = RandomMemory(memory_size=rows, num_envs=worlds, device=setup.device)
    options["experiment"] = {"write_interval": 0, "checkpoint_interval": 0}
    agent = cls(models={role: model(role) for role in roles.split()}, memory=memory, cfg=options, **shared)
    agent.init()
    agent.enable_training_mode(True)
    agent.write_interval = 100  # so it tracks its losses, but has no writer

    @torch.no_grad()
    def collect():
        before, after = setup.random(2, worlds, _OBSERVATIONS)
        done, clock = setup.random(worlds, 1) > 2, {"timestep": 1, "timesteps": 2}
        given = {"observations": before, "states": None, "next_observations": after, "next_states": None}
        outcome = {"rewards": setup.random(worlds, 1), "terminated": done, "truncated": done, "infos": {}}
        agent.record_transition(actions=agent.act(before, None, **clock)[0], **given, **outcome, **clock)

    return agent, collect


def _skrl_step(setup, agent, before_each):
    update = setup.wrap(agent.update)

    def step(number):
        before_each()
        update(timestep=number, timesteps=10**6)
        tracked = [values[-1] for values in agent.tracking_data.values()]
        agent.tracking_data.clear() if number % 10 == 9 else None  # as writing them does
        return torch.tensor(tracked, dtype=torch.float64)

    return step


def skrl_sac(setup):
    """Samples a memory that grows, and reads 13 figures back for its log."""
    from skrl.agents.torch.sac import SAC  # noqa: PLC0415

    roles = "policy critic_1 critic_2 target_critic_1 target_critic_2"
    agent, collect = _skrl_agent(setup, SAC, roles, 200, batch_size=setup.size(256, 8))
    for _ in range(8):
        collect()

    def grow():
        """Count one more row as filled, without the cost of collecting it."""
        agent.memory.memory_index = min(agent.memory.memory_index + 1, 199)

    for tensor in agent.memory.tensors.values():
        tensor.copy_(tensor[:8].repeat(25, 1, 1))
    return _skrl_step(setup, agent, grow)


def skrl_ppo(setup):
    from skrl.agents.torch.ppo import PPO  # noqa: PLC0415
    from skrl.resources.preprocessors.torch import RunningStandardScaler  # noqa: PLC0415

    options = {"rollouts": setup.size(16, 4), "learning_epochs": setup.size(4, 2), "mini_batches": setup.size(4, 2)}
    for name, size in ("observation", _OBSERVATIONS), ("value", 1):
        options[f"{name}_preprocessor"] = RunningStandardScaler
        options[f"{name}_preprocessor_kwargs"] = {"size": size, "device": setup.device}
    agent, collect = _skrl_agent(setup, PPO, "policy value", options["rollouts"], **options)
    for _ in range(options["rollouts"]):
        collect()
    return _skrl_step(setup, agent, lambda: None)


def lightning_fit(setup, batches, epochs=1, after_batch=lambda seconds: None):
    """Have a ``Trainer`` fit a classifier whose ``training_step`` logs. It runs the backward pass itself.

    Return the logged metrics after each batch and epoch followed by the weights, the seconds of each batch, and the
    model.
    """
    import lightning  # noqa: PLC0415

    width, results, seconds = setup.size(256, 8), [], []

    class Classifier(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            layers = (
                nn.Sequential(nn.LayerNorm(width), setup.network(width, width, width)) for _ in range(setup.size(12, 2))
            )
            self.blocks, self.head = nn.ModuleList(layers), nn.Linear(width, 10)

        @setup.wrap
        def training_step(self, batch, batch_idx):
            hidden, labels = batch
            for block in self.blocks:
                hidden = hidden + block(hidden)
            loss = functional.cross_entropy(scores := self.head(hidden), labels)
            self.log("loss", loss, prog_bar=True)
            self.log("accuracy", (scores.argmax(1) == labels).float().mean(), on_step=True, on_epoch=True)
            return loss

        def configure_optimizers(self):
            return setup.adam(self.parameters())

        def on_train_batch_start(self, *_):
            seconds.append(time.perf_counter())

        def on_train_batch_end(self, outputs, *_):
            outputs["loss"].item()
            seconds[-1] = time.perf_counter() - seconds[-1]
            self.on_train_epoch_end()
            after_batch(seconds[-1])

        def on_train_epoch_end(self):
            results.extend(value.cpu().clone() for value in self.trainer.callback_metrics.values())

        def on_train_end(self):
            """After this the trainer moves the model to the CPU, and so its graphs are dropped."""
            if hasattr(self.training_step, "__wrapped__"):
                self.counts = graphcap.stats(self.training_step)

    model, rows = Classifier(), setup.size(64, 4)
    loader = [(torch.randn(rows, width), torch.randint(10, (rows,))) for _ in range(batches)]
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    trainer = lightning.Trainer(accelerator=torch.device(setup.device).type, devices=1, max_epochs=epochs, **quiet)
    trainer.fit(model, torch.utils.data.DataLoader(loader, batch_size=None))
    return [*results, *model.state_dict().values()], seconds, model


AGAINST_PLAIN = {torchrl_sac: 4, skrl_sac: 1, skrl_ppo: 1}
"""Each is to be so many times as fast as plain calls."""
