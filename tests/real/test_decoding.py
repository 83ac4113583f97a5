"""Unedited models of ``transformers``, whose prompts and caches have another size in each call."""

import warnings

import pytest
from example_support import run_example

import graphcap

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
decoders, updates = pytest.importorskip("decoders"), pytest.importorskip("updates")


def as_it_is(step):
    return step


def served(workload, device, calls):
    """Hold a workload against its plain twin, and return the stage's counts."""
    stages, found = [], []
    for wrap in (as_it_is, lambda step: stages.append(graphcap.captured(step)) or stages[0]):
        torch.manual_seed(0)
        with warnings.catch_warnings(action="ignore"):
            step = workload(updates.Setup(str(device), wrap, is_small=True))
            found.append([step(number) for number in range(calls)])
    torch.testing.assert_close(*found, rtol=0, atol=0)
    return graphcap.stats(stages[0])


@pytest.mark.parametrize(
    ("workload", "calls", "captures"),
    [(decoders.one_token, 12, 1), (decoders.static_cache, 5, 2), (decoders.padded_batches, 24, 2)],
    ids=lambda each: getattr(each, "__name__", ""),
)
def test_a_benchmark_is_served_by_graphs(torch, device, workload, calls, captures):
    counts = served(workload, device, calls)
    assert (counts.eager, counts.captures) == (1, captures)
    assert counts.in_graphs >= 0.7


@pytest.mark.parametrize(
    ("family", "config", "options", "captures"),
    [
        ("Llama", {}, {}, 3),
        ("GPT2", {}, {"num_beams": 2}, 3),
        ("Mixtral", {"num_local_experts": 2}, {}, 4),
        ("Gemma3Text", {"sliding_window": 64}, {}, 3),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_a_few_traces_serve_all_prompts_and_a_growing_cache(torch, device, family, config, options, captures):
    def workload(setup):
        model = decoders.language_model(setup, family, **config)
        step = decoders.generating(setup, model, output_logits=True, return_dict_in_generate=True, **options)
        return lambda number: step(number).logits

    counts = served(workload, device, 5)
    assert counts.eager == 1
    assert counts.captures <= captures
    assert counts.in_graphs >= 0.5


def test_the_librarys_own_compiling_leaves_the_tokens_as_they_are(torch, device):
    """By default it compiles on a GPU alone. A stage that it meets there keeps its own graphs."""
    config = transformers.CompileConfig(**({} if device.is_cuda else {"backend": "eager", "mode": None}))
    config._compile_all_devices = True

    def workload(setup):
        model, is_plain = decoders.language_model(setup), setup.wrap is as_it_is
        options = {"max_cache_len": 64, "compile_config": config, "disable_compile": is_plain}
        return decoders.generating(setup, model, cache_implementation="static", **options)

    assert served(workload, device, 4).in_graphs >= 0.7


def test_the_example_with_a_pretrained_model_runs():
    try:
        transformers.AutoConfig.from_pretrained("distilbert/distilgpt2")
    except OSError:
        pytest.skip("needs Hugging Face's hub")
    assert "140 of 144 calls were replayed" in run_example("generate.py", "cpu")
