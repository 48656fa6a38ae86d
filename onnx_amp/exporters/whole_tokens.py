"""Makes up the tokens to trace and check a generator with, and sets the sizes to trace at."""

from itertools import accumulate
from typing import Any

import numpy as np
from numpy.typing import NDArray

TRACED_BATCH, TRACED_LENGTH, TRACED_PAST = 2, 3, 4


def made_up_tokens(config: Any, batch: int, length: int) -> NDArray[np.int64]:
    """Returns any tokens but the pad token, which some models skip when they count positions."""
    decoder = config.get_text_config(decoder=True)
    tokens = np.flatnonzero(np.arange(decoder.vocab_size) != getattr(decoder, "pad_token_id", None))
    return np.random.default_rng(0).choice(tokens, (batch, length)).astype(np.int64)


def token_spans(lengths: tuple[int, ...]) -> list[slice]:
    """Returns consecutive slices of these lengths, one for the tokens of each call."""
    return [slice(end - length, end) for length, end in zip(lengths, accumulate(lengths), strict=True)]
