"""The open graphs of one model. A driver decides which of them runs next, and on what."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Self

import onnx_ir as ir

from onnx_amp.execution.observers import Observer, Probes
from onnx_amp.runtimes.cpu import CpuRunner
from onnx_amp.runtimes.runner import Arrays, Runner


class Session:
    """A context manager that opens a runner for each graph, and closes them all."""

    def __init__(self, runners: Mapping[str, Runner]) -> None:
        self._runners, first = runners, next(iter(runners.values()))
        self.name, self.is_emulated = first.name, first.is_emulated

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            for runner in self._runners.values():
                stack.enter_context(runner)
            self._open = stack.pop_all()
        return self

    def __exit__(self, *exception: object) -> None:
        self._open.close()
        self._runners = {}

    def run(self, graph: str, feeds: Arrays) -> Arrays:
        return self._runners[graph].infer(feeds)

    def overflow(self) -> str | None:
        """Describes the first tensor that overflowed since the last call, in any of the graphs."""
        found = [runner.overflow() for runner in self._runners.values()]  # Asking a runner also resets it.
        return next(filter(None, found), None)


class ObservedSession(Session):
    """Runs prepared FP32 graphs on the CPU, and shows each run to that graph's observers.

    The graphs are changed, and cannot be used afterwards.
    """

    def __init__(self, graphs: Mapping[str, ir.Model], observers: Mapping[str, Sequence[Observer]], label: str) -> None:
        self._probes = {name: Probes(model, observers[name]) for name, model in graphs.items()}
        self._unshown: list[tuple[str, Arrays, Arrays]] = []
        self._is_holding_back = False
        super().__init__({name: CpuRunner(model, label=name or label, in_order=True) for name, model in graphs.items()})

    def run(self, graph: str, feeds: Arrays) -> Arrays:
        results = super().run(graph, feeds)
        self._unshown.append((graph, feeds, results))
        if not self._is_holding_back:
            self.show_runs()
        return self._probes[graph].removed_from(results)

    @contextmanager
    def holding_back(self) -> Iterator[None]:
        """Keeps the runs within the block from the observers, unless `show_runs` is called."""
        self._is_holding_back = True
        try:
            yield
        finally:
            self._is_holding_back, self._unshown = False, []

    def show_runs(self) -> None:
        """Shows the observers the runs that they have not yet seen."""
        for graph, feeds, results in self._unshown:
            self._probes[graph].show(feeds, results)
        self._unshown = []
