"""Finds how many tokens a transformers model takes, from its own files."""

from collections.abc import Mapping
from typing import Any

_POSITION_KEYS = ("max_position_embeddings", "n_positions", "max_seq_len", "max_sequence_length", "seq_length")
# A tokenizer with no maximum writes 1e30, or the largest 32-bit integer.
_SENTINEL = 10**9
# These architectures number their positions from the padding token's id plus one.
_OFFSET_POSITIONS = (
    *("camembert", "data2vec-text", "esm", "ibert", "layoutlmv3", "lilt", "longformer", "luke", "markuplm", "mpnet"),
    *("roberta", "roberta-prelayernorm", "xlm-roberta", "xlm-roberta-xl", "xmod"),
)
# These have relative positions, so the number in their configuration is only the length that they were trained at.
_NO_TABLE = ("t5", "mt5", "umt5", "longt5")


def finite_limit(value: object) -> int | None:
    """Returns None for a missing limit, and for the numbers that stand for "no limit"."""
    return int(value) if isinstance(value, int | float) and 0 < value < _SENTINEL else None


def position_limit(config: Mapping[str, Any]) -> int | None:
    """Returns the number of tokens that the model has positions for."""
    config = config.get("text_config") or config.get("encoder") or config
    kind = config.get("model_type")
    positions = next(filter(None, (finite_limit(config.get(key)) for key in _POSITION_KEYS)), None)
    if positions is None or kind in _NO_TABLE:
        return None
    if kind in _OFFSET_POSITIONS:
        padding = config.get("pad_token_id")
        return positions - 1 - (padding if isinstance(padding, int) else 1)
    return positions
