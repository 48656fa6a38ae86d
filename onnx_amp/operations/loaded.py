"""A model that is ready to run, on the same drivers and runners that validation uses."""

import threading
import warnings
import weakref
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, Self, overload

import numpy as np
from numpy.typing import ArrayLike, NDArray

from onnx_amp.errors import InputError, OnnxAmpWarning, near_names
from onnx_amp.execution.driver import Driver
from onnx_amp.execution.generator import Generator
from onnx_amp.execution.session import Session
from onnx_amp.exporters.hub_preprocess import HubPreprocessor
from onnx_amp.options.declared import RolloutOptions
from onnx_amp.runtimes.arrays import feed_as
from onnx_amp.runtimes.runner import Arrays, Runner
from onnx_amp.runtimes.tensorrt.runner import TensorRTRunner
from onnx_amp.text import some
from onnx_amp.validation.generation import prompt_preprocessor, tokenizer_of

Prompt = str | NDArray[Any]
"""A prompt is a text, or a mono sound at the model's rate."""


class LoadedModel:
    """A model to be called with arrays by keyword.

    It holds its memory until it is closed, or is no longer referred to.
    """

    def __init__(self, driver: Driver, runners: Mapping[str, Runner]) -> None:
        self._driver, self._inputs = driver, {spec.name: spec for spec in driver.inputs}
        self._session, self._lock = Session(runners).__enter__(), threading.Lock()
        self._close = weakref.finalize(self, self._session.__exit__)
        self.runtime = self._session.name
        """This names what runs the model, as reports do."""
        first = runners[driver.first]
        self._profile = next(iter(first.profiles), {}) if isinstance(first, TensorRTRunner) else {}

    def __call__(self, /, **inputs: ArrayLike) -> Arrays:
        """Returns the outputs by name, which later calls leave alone. A generator gives its first step's logits."""
        with self._lock:  # An engine has one set of buffers.
            return self._driver.run(self._session, self._feeds(inputs))

    @overload
    def generate(self, text: Prompt, *, max_new_tokens: int = ...) -> str: ...
    @overload
    def generate(self, text: list[str] | list[NDArray[Any]], *, max_new_tokens: int = ...) -> list[str]: ...
    def generate(
        self, text: Prompt | Sequence[Prompt], *, max_new_tokens: int = RolloutOptions.max_new_tokens.default
    ) -> str | list[str]:
        """Returns what greedy decoding writes after a text or for a sound. A list of them is run as one batch."""
        most = RolloutOptions(max_new_tokens=max_new_tokens).max_new_tokens
        prompts = list(text) if isinstance(text, list | tuple) else [text]
        with self._lock:
            driver, preprocessor, tokenizer = self._generator
            is_text = preprocessor.modality == "text"
            if not prompts or not all(isinstance(each, str if is_text else np.ndarray) for each in prompts):
                raise InputError(
                    f"{driver.model.label} generates from {'a text' if is_text else 'an array'}, or a list."
                )
            for cut in set(filter(None, map(preprocessor.describe_truncation, prompts))):
                warnings.warn(f"A prompt is too long. {cut}.", OnnxAmpWarning, stacklevel=2)
            feeds = self._feeds({name: feed for name, feed in preprocessor(prompts).items() if name in self._inputs})
            tokens = driver.texts(self._session, driver.routes[0], self._padded(feeds, driver), most)
            texts = list(map(tokenizer.spell, tokens[: len(prompts)]))
        return texts if isinstance(text, list | tuple) else texts[0]

    def close(self) -> None:
        """Gives back the model's memory, on the GPU too."""
        with self._lock:
            self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _feeds(self, inputs: Mapping[str, Any]) -> Arrays:
        label, specs = self._driver.model.label, self._inputs
        if not self._close.alive:
            raise InputError(f"{label} has been closed. Load it again.")
        missing = [name for name, spec in specs.items() if not (name in inputs or spec.has_default or spec.is_optional)]
        if unknown := [name for name in inputs if name not in specs]:
            name = unknown[0]
            raise InputError(f"{label} has no input {name!r}, only {some(list(specs), 8)}.{near_names(name, specs)}")
        if missing:
            raise InputError(f"{label} also needs {some([str(specs[name]) for name in missing], 8)}.")
        types = {name: spec.dtype for name, spec in specs.items() if spec.is_tensor and spec.dtype is not None}
        return {name: feed_as(inputs, name, types[name]) if name in types else inputs[name] for name in inputs}

    @cached_property
    def _generator(self) -> tuple[Generator, HubPreprocessor, HubPreprocessor]:
        driver = self._driver
        if not isinstance(driver, Generator):
            raise InputError(f"{driver.model.label} is not a generator's folder, so it can only be called with arrays.")
        preprocessor, tokenizer = prompt_preprocessor(driver), tokenizer_of(driver)
        if not (isinstance(preprocessor, HubPreprocessor) and tokenizer):
            raise InputError(f"{driver.model.label} has no tokenizer. Copy its files there from the model's source.")
        return driver, preprocessor.for_inputs(driver.inputs), tokenizer

    def _padded(self, prompt: Arrays, driver: Generator) -> Arrays:
        """Pads a prompt to the least that an engine takes, since one that is built from samples has a narrow range."""
        # A decoder is padded on the left, which moves its tokens unless it is told their positions.
        keeps_positions = driver.encoder or any(spec.name == "position_ids" for spec in driver.specs[driver.first])
        padded = dict(prompt)
        for name in prompt.keys() & self._profile.keys():
            (rows, length, *_), feed = self._profile[name].min, prompt[name]
            if feed.ndim == 2 and "attention_mask" in prompt and keeps_positions:
                feed = np.pad(feed, [(0, 0), (0, max(length - feed.shape[1], 0))])
            padded[name] = np.resize(feed, (max(rows, len(feed)), *feed.shape[1:]))
        return padded
