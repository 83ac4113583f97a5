"""Decoding, and other steps whose sizes vary."""

import decoders
from torch_trial import Trial, benchmarks_of

BENCHMARKS = tuple(
    benchmarks_of(
        Trial(decoders.one_token, 1.3, has_hand=True, has_compile=True),
        Trial(decoders.static_cache, 3, calls=16),
        Trial(decoders.growing_cache, 2, calls=16),
        Trial(decoders.growing_cache_of_gpt2, 1.5, calls=16),
        Trial(decoders.padded_batches, 2),
    )
)
