"""Generates text with a language model from Hugging Face, plainly and on graphs.

    pip install transformers
    python examples/generate.py [MODEL] [--tokens 24] [--rounds 2]
    python examples/generate.py --random-layers 12      # a model with random weights, which needs no download

One line decorates the ``forward`` of the model's class. The prompts differ in length and the cache grows with each
token, yet a few traces serve all calls. It uses the GPU if there is one. On the CPU the calls replay too, but gain no
speed.
"""

import argparse
import sys
import time

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, ByT5Tokenizer, LlamaConfig

import graphcap

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
PROMPTS = ["A robot learns to walk by", "The first thing to know about a graphics card is that", "Long ago,"]


def pretrained(name):
    return AutoTokenizer.from_pretrained(name), AutoModelForCausalLM.from_pretrained(name)


def with_random_weights(layers):
    """Return a small Llama, and a tokenizer that has no files as its tokens are bytes."""
    torch.manual_seed(0)
    tokenizer = ByT5Tokenizer()
    sizes = {"hidden_size": 256, "intermediate_size": 512, "num_attention_heads": 4, "num_hidden_layers": layers}
    config = LlamaConfig(vocab_size=len(tokenizer), pad_token_id=tokenizer.pad_token_id, eos_token_id=None, **sizes)
    return tokenizer, AutoModelForCausalLM.from_config(config).eval()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", nargs="?", default="distilbert/distilgpt2", help="a name on the hub, or a folder")
    parser.add_argument("--random-layers", type=int, metavar="N", help="build a model of N layers instead")
    parser.add_argument("--tokens", type=int, default=24, help="to add to each prompt")
    parser.add_argument("--rounds", type=int, default=2, help="how often the three prompts are completed")
    args = parser.parse_args()

    tokenizer, model = with_random_weights(args.random_layers) if args.random_layers else pretrained(args.model)
    model.to(DEVICE)

    def complete(prompt):
        began = time.perf_counter()
        inputs = tokenizer(prompt, return_tensors="pt").to(DEVICE)
        tokens = model.generate(**inputs, max_new_tokens=args.tokens, do_sample=False)[0].tolist()
        return tokens, time.perf_counter() - began

    plain = [complete(prompt) for prompt in PROMPTS * args.rounds]
    type(model).forward = graphcap.captured(type(model).forward)
    on_graphs = [complete(prompt) for prompt in PROMPTS * args.rounds]

    is_equal = [tokens for tokens, _ in on_graphs] == [tokens for tokens, _ in plain]
    counts = graphcap.stats(model.forward)
    print(ascii(tokenizer.decode(on_graphs[0][0])))
    print(f"{counts.replays} of {counts.calls} calls were replayed on {DEVICE}.")
    print(f"The tokens {'equal' if is_equal else 'DIFFER FROM'} those of plain calls.")
    print(f"The last prompt took {plain[-1][1]:.3f} s plainly, and {on_graphs[-1][1]:.3f} s with graphcap.\n")
    print(graphcap.report())
    return 0 if is_equal else 1


if __name__ == "__main__":
    sys.exit(main())
