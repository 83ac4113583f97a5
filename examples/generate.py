"""Generate text with a pretrained model from Hugging Face, plainly and on graphs.

pip install transformers
python examples/generate.py [MODEL]
"""

import sys
import time

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import graphcap

PROMPTS = ["A robot learns to walk by", "The first thing to know about a graphics card is that", "Long ago,"] * 2

name = sys.argv[1] if len(sys.argv) > 1 else "distilbert/distilgpt2"
device = "cuda" if torch.cuda.is_available() else "cpu"
tokenizer = AutoTokenizer.from_pretrained(name)
model = AutoModelForCausalLM.from_pretrained(name).to(device)


def complete(prompt):
    began = time.perf_counter()
    tokens = model.generate(**tokenizer(prompt, return_tensors="pt").to(device), max_new_tokens=24, do_sample=False)
    return tokenizer.decode(tokens[0]), time.perf_counter() - began


plain = [complete(prompt) for prompt in PROMPTS]
model.forward = graphcap.captured(model.forward)
on_graphs = [complete(prompt) for prompt in PROMPTS]

assert [text for text, _ in on_graphs] == [text for text, _ in plain]
counts = graphcap.stats(model.forward)
print(repr(on_graphs[0][0]))
print(f"{counts.replays} of {counts.calls} calls were replayed.")
print(f"The last prompt took {plain[-1][1]:.3f} s plainly, and {on_graphs[-1][1]:.3f} s with graphcap.")
