"""Steps that seed torch's generators, make their own, or ask torch about itself."""

from types import SimpleNamespace

import pytest
from support import has_graphs, twins

torch = pytest.importorskip("torch")


def drawing(device, body, **options):
    """``body(world, number)`` is the step. A draw after each call shows how it has left the generators."""

    def make():
        world = SimpleNamespace(device=str(device), generator=torch.Generator(str(device)), kept=[])

        def call(step, number):
            kept = [torch.rand(2, generator=each, device=world.device) for each in world.kept[-3:]]
            return step(number), noise(world), kept

        return lambda number: body(world, number), call, ()

    return twins(make, 40, **options)


def noise(world, generator=None):
    return torch.rand(4, generator=generator, device=world.device).mul(2).sub(1).tanh().square()


SEEDERS = {
    "manual_seed": lambda seed: torch.manual_seed(seed),
    "of_cuda": lambda seed: torch.cuda.manual_seed(seed),
    "of_all_gpus": lambda seed: torch.cuda.manual_seed_all(seed),
    "of_the_default_generator": lambda seed: torch.default_generator.manual_seed(seed),
}


@pytest.mark.parametrize("changes", [False, True])
@pytest.mark.parametrize("name", SEEDERS)
def test_a_step_may_seed_between_its_draws(torch, device, name, changes):
    def body(world, number):
        before = noise(world)
        SEEDERS[name](number if changes else 7)
        return before, noise(world)

    assert has_graphs(drawing(device, body))


def test_a_step_may_seed_an_older_generator(torch, device):
    drawing(device, lambda world, number: noise(world, world.generator.manual_seed(number)))


def test_a_step_may_put_the_generators_state_back(torch, device):
    def body(world, _):
        with torch.random.fork_rng([device.ordinal] if device.is_cuda else []):
            inside = noise(world)
        return inside, noise(world), torch.initial_seed()

    drawing(device, body)


@pytest.mark.parametrize("is_seeded", [False, True])
def test_each_call_has_a_new_generator(torch, device, is_seeded):
    def body(world, number):
        generator = torch.Generator(world.device)
        world.kept.append(generator.manual_seed(number) if is_seeded else generator)
        return noise(world, generator), noise(world, generator)

    drawing(device, body)


def test_a_new_generator_goes_on_after_a_side_exit(torch, device):
    def body(world, number):
        generator = torch.Generator(world.device).manual_seed(number)
        return noise(world, generator) if noise(world, generator)[0] > 0.2 else generator.initial_seed()

    drawing(device, body)


def test_a_step_may_go_through_a_loader_that_shuffles(torch, device):
    rows = torch.utils.data.TensorDataset(torch.arange(12.0, device=str(device)).view(6, 2))
    loader = torch.utils.data.DataLoader(rows, 4, shuffle=True)
    drawing(device, lambda *_: [batch.cumsum(0) for (batch,) in loader])


QUERIES = {
    "a_complex_dtype": lambda: str(torch.float32.to_complex()),
    "another_backend": lambda: torch.mtia.is_available(),
    "the_profiler": lambda: torch.autograd._profiler_enabled(),
    "cudnn": lambda: torch.backends.cudnn.version(),
    "architectures": lambda: torch.cuda.get_arch_list(),
    "memory": lambda: torch.cuda.max_memory_allocated() >= 0,
}


@pytest.mark.parametrize("name", QUERIES)
def test_a_step_may_ask_torch_about_itself(torch, device, name):
    assert has_graphs(drawing(device, lambda world, _: (QUERIES[name](), noise(world))))


def test_a_step_may_select_the_device_that_is_current(torch, device):
    def body(world, _):
        with torch.cuda.device(device.ordinal if device.is_cuda else -1):
            return noise(world)

    assert has_graphs(drawing(device, body))
