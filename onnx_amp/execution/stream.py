"""Runs a graph that is fed its own state: each input is one step of a stream."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import onnx_ir as ir

from onnx_amp.errors import InputError
from onnx_amp.execution.driver import Driver
from onnx_amp.execution.session import Session
from onnx_amp.graph.interface import TensorSpec, is_batched, output_specs
from onnx_amp.graph.links import state_links
from onnx_amp.graph.model import Model
from onnx_amp.runtimes.runner import Arrays


class Stream(Driver):
    """Drives a graph with a state.

    `run` takes one step from the state that it is fed, and `steps` carries the state on.
    """

    def __init__(self, model: Model, graphs: Mapping[str, ir.Model], state: Sequence[str]) -> None:
        super().__init__(model, graphs)
        self.links = state_links(state, output_specs(graphs[self.first]), self.specs[self.first])
        self._states = {name for _, name in self.links.pairs}

    @property
    def inputs(self) -> list[TensorSpec]:
        """Returns the inputs that a caller feeds.

        The state is optional: the first step may hold the one to start from.
        """
        return [
            replace(spec, shape=None, has_default=True) if spec.name in self._states else spec
            for spec in self.specs[self.first]
        ]

    def steps(self, session: Session, inputs: Iterable[Arrays]) -> Iterator[tuple[Arrays, Arrays]]:
        """Yields all that was fed at each step, and the results."""
        state: Arrays | None = None
        for given in inputs:
            feeds = given | (self._first_state(given) if state is None else state)
            results = self.run(session, feeds)
            if missing := [output for output, _ in self.links.pairs if output not in results]:
                raise InputError(
                    f"The candidate has no output '{missing[0]}' to feed back. "
                    "Name an output of both models in --state."
                )
            state = {name: results[output] for output, name in self.links.pairs}
            yield feeds, results

    def run_every_graph(self, session: Session, feeds: Arrays) -> None:
        next(self.steps(session, [feeds]))

    def _first_state(self, feeds: Arrays) -> Arrays:
        """Returns the state as the first step gives it, or else zeros."""
        specs = {spec.name: spec for spec in self.specs[self.first]}
        fed = {specs[name]: np.shape(feed) for name, feed in feeds.items() if name not in self._states}
        sizes = {
            dim: size for spec, shape in fed.items() for dim, size in zip(spec.shape or (), shape, strict=False) if dim
        }
        batch = next((shape[0] for spec, shape in fed.items() if len(shape) > 1 and is_batched(spec)), 1)
        state = {}
        for spec in (specs[name] for name in self._states):
            if (given := feeds.get(spec.name)) is not None:
                is_stacked = spec.shape is not None and np.ndim(given) == len(spec.shape) + 1
                state[spec.name] = given[0] if is_stacked else given
            elif spec.shape is None or not spec.is_tensor:
                raise InputError(
                    f"The model does not declare the shape of '{spec.name}', so the first sample must hold it."
                )
            elif not spec.has_default:
                state[spec.name] = np.zeros(_empty_shape(spec, sizes, batch), spec.dtype)
        return state


def _empty_shape(spec: TensorSpec, sizes: dict[Any, int], batch: int) -> list[int]:
    """Returns the shape of a state before the first step. `sizes` has the named axes of the other inputs.

    An axis that no other input has is the batch, if it is named so or not at all. A cache grows along any other, so
    that starts at 0.
    """
    shape, has_batch = [], any(isinstance(dim, str) and dim in sizes for dim in spec.shape or ())
    for dim in spec.shape or ():
        if isinstance(dim, int) or dim in sizes:
            shape.append(dim if isinstance(dim, int) else sizes[dim])
        elif is_batched(replace(spec, shape=(dim,))) and not has_batch:
            shape.append(batch)
            has_batch = True
        else:
            shape.append(0)
    return shape
