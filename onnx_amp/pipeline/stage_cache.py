"""Serves one run's stages from the cache, and works out each digest that their keys need only once."""

from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from onnx_amp.pipeline.cache import Cache, StageOutput, default_folder
from onnx_amp.pipeline.cache_keys import cache_key, model_digest, sample_names, samples_key
from onnx_amp.pipeline.job import Job
from onnx_amp.reports.privacy import hide_samples
from onnx_amp.reports.report import Report


class Lookup(NamedTuple):
    report: Report
    is_cached: bool


class StageCache:
    """Fetches or makes the results of a job's stages. With --no-cache it makes them all, and hashes nothing."""

    def __init__(self, job: Job) -> None:
        options = job.options
        self.store = Cache(options.cache_dir or default_folder(), refresh=options.refresh) if options.cache else None
        self._job = job
        self._digests: dict[Path, str] = {}

    def get(self, stage: str, depends: Sequence[object] | None, make: Callable[[], StageOutput]) -> Lookup:
        """Returns the stage's report, once its files are in the run's folder.

        `depends` lists all that the result depends on. It is None if that cannot be known, and nothing is then cached.
        """
        shows_samples = self._job.options.show_samples

        def make_for_readers() -> StageOutput:
            made = make()  # CI uploads the cache too, so samples are hidden before a report is stored.
            return made if shows_samples else made._replace(report=hide_samples(made.report))

        if self.store is None or depends is None:
            return Lookup(make_for_readers().report, is_cached=False)
        key = cache_key(stage, *depends, shows_samples)
        made, is_cached = self.store.get(key, self._job.folder.path, make_for_readers)
        return Lookup(made.report, is_cached)

    def digest(self, model: Path) -> str | None:
        """Returns a model's digest. Several stages depend on each model, which may be gigabytes, so it is read once."""
        if self.store and model.exists() and model not in self._digests:
            self._digests[model] = model_digest(model)
        return self._digests.get(model)

    def forget_digest(self, model: Path) -> None:
        self._digests.pop(model, None)

    @cached_property
    def samples_key(self) -> object:
        """Identifies what the model is fed."""
        samples = self._job.samples
        return samples_key(samples) if samples and self.store else None

    @cached_property
    def named_samples_key(self) -> object:
        """Identifies the samples and their names too. A verdict names its samples, whereas an engine does not."""
        samples = self._job.samples
        return [self.samples_key, sample_names(samples)] if samples and self.store else None
