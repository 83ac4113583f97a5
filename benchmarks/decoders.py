"""Language models from ``transformers`` with random weights, and a training step on batches of many lengths.

The workloads have the form that ``updates.py`` describes.
"""

import torch
import transformers
from torch import nn
from updates import descend


def language_model(setup, family="Llama", **options):
    """Return a model of about GPT-2's size, in bfloat16."""
    transformers.logging.set_verbosity_error()
    width, heads = setup.size(768, 32), setup.size(12, 4)
    sizes = {"vocab_size": setup.size(32_000, 200), "hidden_size": width, "num_hidden_layers": setup.size(12, 2)}
    if family != "GPT2":
        sizes |= {"intermediate_size": setup.size(2048, 64), "num_key_value_heads": 2, "head_dim": width // heads}
    tokens = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": None}
    config = getattr(transformers, f"{family}Config")(num_attention_heads=heads, **sizes, **tokens, **options)
    with torch.device(setup.device):
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


def generating(setup, model, **options):
    """Each call completes a prompt of another length, greedily and by sampling in turn."""
    model.forward = setup.wrap(model.forward)

    def step(number):
        prompt = torch.randint(2, 200, (1, 5 + number * 7 % 16), device=setup.device)
        settings = {"max_new_tokens": setup.size(24, 6), "do_sample": number % 2 == 1, **options}
        return model.generate(prompt, attention_mask=torch.ones_like(prompt), **settings)

    return step


def growing_cache(setup):
    return generating(setup, language_model(setup))


def growing_cache_of_gpt2(setup):
    return generating(setup, language_model(setup, "GPT2"))


def static_cache(setup):
    """Each prompt gets a new cache."""
    options = {"cache_implementation": "static", "max_cache_len": 128, "disable_compile": True}
    return generating(setup, language_model(setup), **options)


def one_token(setup):
    """Decodes with a static cache of the caller's, as a hand graph can too."""
    model = language_model(setup)
    cache, latest = transformers.StaticCache(config=model.config, max_cache_len=512), []

    def next_token(tokens):
        return model(input_ids=tokens, past_key_values=cache, use_cache=True).logits[:, -1:].argmax(2)

    wrapped = setup.wrap(next_token)

    @torch.no_grad()
    def step(number):
        if number % 480 == 0:
            cache.reset()
            latest[:] = [next_token(torch.arange(2, 18, device=setup.device).unsqueeze(0))]
        latest[0] = wrapped(latest[0])
        return latest[0]

    return step


def padded_batches(setup):
    """Trains a small encoder on batches that have 30 different lengths."""
    layers = (nn.TransformerEncoderLayer(64, 4, 128, 0.0, batch_first=True) for _ in range(setup.size(2, 1)))
    network = nn.Sequential(nn.Embedding(100, 64), *layers).to(setup.device)
    optimiser, lengths = setup.adam(network.parameters()), setup.size(30, 3)
    update = setup.wrap(lambda tokens: descend(optimiser, network(tokens).square().mean()))
    return lambda number: update(torch.randint(100, (16, 8 + number * 7 % lengths), device=setup.device))
