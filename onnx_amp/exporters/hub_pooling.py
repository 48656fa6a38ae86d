"""The pooling that makes a sentence-transformers model's embedding, which is what its users deploy."""

from dataclasses import dataclass
from typing import Any

from onnx_amp.exporters.hub_files import HubFiles

_MODES = {"mean_tokens": "mean", "cls_token": "cls"}


@dataclass(frozen=True)
class Pooling:
    mode: str
    normalize: bool

    def __call__(self, tokens: Any, mask: Any) -> Any:
        """Pools with the same arithmetic as sentence-transformers, guards included."""
        if self.mode == "cls":
            pooled = tokens[:, 0]
        else:
            weights = mask.unsqueeze(-1).to(tokens.dtype)
            pooled = (tokens * weights).sum(1) / weights.sum(1).clamp(min=1e-9)
        return pooled / pooled.norm(dim=1, keepdim=True).clamp(min=1e-12) if self.normalize else pooled


def has_pooling(files: HubFiles) -> bool:
    return "Pooling" in _steps(files)


def _steps(files: HubFiles) -> dict[str, str]:
    return {step["type"].rpartition(".")[2]: step["path"] for step in files.settings("modules.json") or []}


def find_pooling(files: HubFiles, notes: list[str]) -> Pooling | None:
    if not has_pooling(files):
        return None
    steps = _steps(files)
    settings = files.settings(f"{steps['Pooling']}/config.json") or {}
    flags = [key.removeprefix("pooling_mode_") for key in settings if key.startswith("pooling_mode_")]
    modes = [_MODES.get(flag, flag) for flag in flags if settings[f"pooling_mode_{flag}"]]
    modes = modes or [settings.get("pooling_mode", "unknown")]
    others = sorted(steps.keys() - {"Transformer", "Pooling", "Normalize"})
    if others or modes not in (["mean"], ["cls"]):
        unsupported = ", ".join(others) or f"{modes} pooling"
        notes.append(f"There is no sentence_embedding output: the model's {unsupported} is not supported.")
        return None
    return Pooling(modes[0], normalize="Normalize" in steps)
