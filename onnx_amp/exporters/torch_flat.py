"""Gives any module the signature of an ONNX graph: named tensors in, named tensors out."""

import dataclasses
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils import _pytree as pytree

from onnx_amp.errors import InputError
from onnx_amp.exporters.captured import ExpectedRun, Feeds, choose_names
from onnx_amp.exporters.torch_eval import fp32_on_cpu

Arguments = tuple[tuple[Any, ...], dict[str, Any]]
Head = Callable[[Any, Mapping[str, Any]], Any]
"""A head makes the graph's outputs from the module's result and its keyword arguments."""

INNER = "onnx_amp_inner"
"""This attribute holds the user's module. It starts every traced path, and is stripped afterwards."""


class FlatModule(torch.nn.Module):  # type: ignore[misc]
    """Wraps a module so that it takes and returns flat tuples of tensors.

    The example's tensors, however nested, become inputs. Any other argument becomes a constant of the graph.
    """

    def __init__(
        self, module: Any, call: Arguments, names: Sequence[str] | None = None, head: Head | None = None
    ) -> None:
        super().__init__()
        self.training = False
        self.add_module(INNER, module)
        self._head = head
        arguments, keywords = call
        leaves, self._structure = pytree.tree_flatten((arguments, keywords), is_leaf=_is_array)
        self._constants = {index: leaf for index, leaf in enumerate(leaves) if not _is_array(leaf)}
        named = {**dict(zip(_parameter_names(module, len(arguments)), arguments, strict=True)), **keywords}
        own_names = [name for name, _ in _named_arrays(named)]
        arrays = [_as_feed(leaf) for leaf in leaves if _is_array(leaf)]
        if not arrays:
            raise InputError("The example inputs hold no tensor. Give a tensor, a tuple or a dict of them.")
        if len(own_names) != len(arrays):
            raise InputError("Example inputs must be tensors, or tuples, lists and dicts of them.")
        self.example: Feeds = dict(zip(choose_names("input", own_names, names), arrays, strict=True))

    def forward(self, *tensors: Any) -> tuple[Any, ...]:
        return tuple(self.named_outputs(tensors).values())

    @property
    def inner(self) -> Any:
        return self.get_submodule(INNER)

    def call(self, tensors: Sequence[Any]) -> Arguments:
        """Returns the module's own arguments, with these tensors in the places of the example's."""
        rest = iter(tensors)
        leaves = [self._constants[i] if i in self._constants else next(rest) for i in range(self._structure.num_leaves)]
        arguments, keywords = pytree.tree_unflatten(leaves, self._structure)
        return arguments, keywords

    def named_outputs(self, tensors: Sequence[Any]) -> dict[str, Any]:
        arguments, keywords = self.call(tensors)
        result = self.inner(*arguments, **keywords)
        result = self._head(result, keywords) if self._head else result
        return dict(_named_arrays(result, "" if _fields(result) is not None else "output"))

    def probe(self, feeds: Feeds) -> ExpectedRun:
        """Runs the module on `feeds`, and returns them with its outputs."""
        return ExpectedRun(feeds, [output.detach().numpy().copy() for output in self(*tensors_of(feeds))])


def tensors_of(feeds: Feeds) -> tuple[Any, ...]:
    """Returns the feeds as tensors. They are copies, since a model may write to its inputs."""
    return tuple(torch.from_numpy(array.copy()) for array in feeds.values())


def as_call(example: Any) -> Arguments:
    """Returns the example as arguments. A dict gives keywords, a tuple or list gives several, and anything else one."""
    if isinstance(example, Mapping):
        return (), dict(example)
    return (tuple(example) if isinstance(example, tuple | list) else (example,)), {}


def _is_array(value: Any) -> bool:
    return isinstance(value, torch.Tensor | np.ndarray)


def _as_feed(array: Any) -> Any:
    return fp32_on_cpu(torch.as_tensor(array)).numpy().copy()


def _parameter_names(module: Any, count: int) -> list[str]:
    try:
        parameters = list(inspect.signature(module.forward).parameters.values())
    except ValueError:  # A scripted module has no Python signature.
        parameters = []
    names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)][:count]
    return names + [f"input_{index}" if count > 1 else "input" for index in range(len(names), count)]


def _fields(value: Any) -> Mapping[Any, Any] | None:
    """Returns the parts of a container whose parts have names."""
    if isinstance(value, Mapping):
        return value
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return dict(zip(value._fields, value, strict=True))
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return None


def _named_arrays(value: Any, name: str = "") -> Iterator[tuple[str, Any]]:
    """Yields each array inside nested containers, named by the keys and indices that lead to it."""
    if _is_array(value):
        yield name, value
        return
    parts = _fields(value) or (dict(enumerate(value)) if isinstance(value, tuple | list) else {})
    for key, part in parts.items():
        yield from _named_arrays(part, f"{name}_{key}" if name else str(key))
