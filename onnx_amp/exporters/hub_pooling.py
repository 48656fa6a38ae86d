"""Reads and applies a sentence-transformers model's pooling, which makes the embedding that its users deploy."""

from dataclasses import dataclass
from typing import Any

from onnx_amp.exporters.hub_files import HubFiles

_FLAG = "pooling_mode_"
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
    return "Pooling" in _module_paths(files)


def _module_paths(files: HubFiles) -> dict[str, str]:
    """Returns the subfolder of each module that modules.json lists, by its class name, such as "Pooling"."""
    return {step["type"].rpartition(".")[2]: step["path"] for step in files.settings("modules.json") or []}


def find_pooling(files: HubFiles, notes: list[str]) -> Pooling | None:
    """Returns the model's pooling. If it has none, or one that is not supported and gets a note, returns None."""
    modules = _module_paths(files)
    if "Pooling" not in modules:
        return None
    settings = files.settings(f"{modules['Pooling']}/config.json") or {}
    flags = [key.removeprefix(_FLAG) for key in settings if key.startswith(_FLAG) and settings[key]]
    modes = [_MODES.get(flag, flag) for flag in flags] or [settings.get("pooling_mode", "unknown")]
    others = sorted(modules.keys() - {"Transformer", "Pooling", "Normalize"})
    if others or modes not in (["mean"], ["cls"]):
        unsupported = ", ".join(others) or f"{modes} pooling"
        notes.append(f"There is no sentence_embedding output: the model's {unsupported} is not supported.")
        return None
    return Pooling(modes[0], normalize="Normalize" in modules)
