"""Gives a language model the loss of TRL's SFTTrainer, which takes a far larger share of a step than the model's own.

TRL computes the logits in tiles, twice, and makes a dozen passes over each tile for its entropy and its accuracy.
"""

from importlib.util import find_spec
from typing import Any

import transformers

from imbrex._cli.errors import UsageError

ARGUMENTS = {"fused_lm_head": True}  # They go into each call of the model.
_TILE_TOKENS, _TILE_WORDS = 4096, 32768
_TILES_HELD = 9  # Stock has about so many temporaries of a tile's size at once.


def is_chosen(model: Any, loss: str | None) -> bool:
    """Follows `--loss`. Left out, a model that SFTTrainer takes gets its loss wherever TRL is installed."""
    causal_class: Any = transformers.MODEL_FOR_CAUSAL_LM_MAPPING.get(type(model.config), None)
    is_causal = causal_class is type(model)
    if loss == "trl" and not is_causal:
        raise UsageError(f"--loss trl is for a causal language model, and this is a {type(model).__name__}")
    if loss == "own" or not is_causal:
        return False
    if find_spec("trl") is not None:
        import trl.trainer

        if hasattr(trl.trainer, "add_fused_lm_head"):  # Earlier releases train with the model's own loss.
            return True
    if loss == "trl":
        raise UsageError("--loss trl needs a recent TRL. Install it with: pip install --upgrade trl")
    return False


def add_to(model: Any) -> None:
    from trl.trainer.utils import add_fused_lm_head

    add_fused_lm_head(model, outputs=("log_probs", "entropy", "is_top1"))


def floats_held(tokens: int, words: int) -> int:
    return _TILES_HELD * min(tokens, _TILE_TOKENS) * min(words, _TILE_WORDS)
