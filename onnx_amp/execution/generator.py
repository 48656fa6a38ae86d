"""Greedy decoding with the graphs of a folder, which are told apart by their inputs and outputs."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from onnx_amp.errors import InputError, OnnxAmpWarning, ShapeError, import_extra
from onnx_amp.execution.driver import Driver
from onnx_amp.execution.session import Session
from onnx_amp.graph.interface import TensorSpec, input_specs, output_specs
from onnx_amp.graph.links import CACHE, CACHE_INPUTS, LOGITS, Links
from onnx_amp.graph.model import Model
from onnx_amp.runtimes.runner import Arrays
from onnx_amp.text import counted, some

_ENCODED = "last_hidden_state=encoder_hidden_states"
DECODER_PROMPT = "tokens after the start"
"""The key under which a prompt may give the decoder's first tokens, beside the encoder's inputs."""
_BRANCH = "use_cache_branch"
_CAUSAL = "ForCausalLM", "LMHeadModel"
Tokens = NDArray[np.int64]


class Route(NamedTuple):
    """The graphs for the first step and for the others. A folder may hold a merged decoder beside separate ones."""

    first: str
    later: str


class DecodingStep(NamedTuple):
    """One step of decoding, for all the rows of a batch."""

    logits: NDArray[Any]
    """The scores as [batch, vocabulary], with -inf for the tokens that the settings suppress."""
    tokens: Tokens
    is_running: NDArray[np.bool_]
    """Whether each row is still running, and has not ended at an earlier step."""


class Generator(Driver):
    """Drives a text generator. `steps` decodes from a prompt, and `run` returns only the logits of the first step."""

    owns_a_cache = True

    def __init__(
        self,
        model: Model,
        graphs: Mapping[str, ir.Model],
        encoder: str | None,
        routes: list[Route],
        settings: Mapping[str, Any],
    ) -> None:
        super().__init__(model, graphs)
        self.encoder, self.routes, self.settings = encoder, routes, settings
        self.first, self.last = encoder or routes[0].first, routes[0].later
        outputs = dict.fromkeys(spec.name for graph in graphs.values() for spec in output_specs(graph))
        inputs = {spec.name for specs in self.specs.values() for spec in specs}
        self.links = Links.matching([_ENCODED, CACHE], outputs, inputs)

    @property
    def inputs(self) -> list[TensorSpec]:
        if self.encoder:
            return list(self.specs[self.encoder])
        # The decoder's other inputs are made during decoding, so a prompt may have any shape.
        wanted = [spec for spec in self.specs[self.routes[0].first] if spec.name in ("attention_mask", "input_ids")]
        return [TensorSpec(s.name, s.dtype, ("batch", "length"), has_default=s.name != "input_ids") for s in wanted]

    def run(self, session: Session, feeds: Arrays) -> Arrays:
        return {LOGITS: next(self.steps(session, self.routes[0], feeds, 1)).logits}

    def run_every_graph(self, session: Session, feeds: Arrays) -> None:
        for route in self.routes:
            list(self.steps(session, route, feeds, 2))

    def steps(
        self, session: Session, route: Route, prompt: Arrays, most: int, given: Tokens | None = None
    ) -> Iterator[DecodingStep]:
        """Yields up to `most` steps, until every row has ended.

        If `given` holds tokens as [batch, steps], those are fed back instead of the likeliest ones.
        """
        known = self._start(session, prompt)
        rows, fixed = len(known["input_ids"]), self.fixed_tokens()
        is_running = np.ones(rows, bool)
        for index in range(len(fixed) + most):
            logits = self._run(session, route.later if index else route.first, known, is_first=not index)
            step = index - len(fixed)
            self._mask_logits(logits, fixed[index] if step < 0 else None, is_first=step == 0)
            tokens = logits.argmax(1) if given is None or step < 0 else given[:, step]
            if step >= 0:
                yield DecodingStep(logits, tokens, is_running)
                is_running = is_running & ~np.isin(tokens, self._setting_as_list("eos_token_id"))
            if not is_running.any():
                return
            known["input_ids"] = np.hstack([known["input_ids"], tokens[:, None]])
            known["attention_mask"] = np.pad(known["attention_mask"], ((0, 0), (0, 1)), constant_values=1)

    def texts(self, session: Session, route: Route, prompt: Arrays, most: int) -> list[list[int]]:
        """Returns each row's new tokens. A text that outgrows an engine's profiles ends there, with a warning."""
        steps = []
        try:
            for step in self.steps(session, route, prompt, most):
                steps.append(np.where(step.is_running, step.tokens, -1))
        except ShapeError as error:
            if not steps:
                raise
            warnings.warn(f"A text was cut after {counted(len(steps), 'token')}. {error}", OnnxAmpWarning, stacklevel=3)
        return [row[row >= 0].tolist() for row in np.stack(steps, 1)]

    def _start(self, session: Session, prompt: Arrays) -> Arrays:
        """Returns the tensors that the decoder's first step is fed from. The encoder runs here, if there is one."""
        if self.encoder is None:
            ids = prompt["input_ids"]
            mask = prompt.get("attention_mask", np.ones_like(ids))
            order = np.argsort(mask != 0, axis=1, kind="stable")  # Padding goes first, since new tokens go last.
            return {
                "input_ids": np.take_along_axis(ids, order, 1),
                "attention_mask": np.take_along_axis(mask, order, 1),
            }
        encoded = session.run(self.encoder, {name: feed for name, feed in prompt.items() if name != DECODER_PROMPT})
        known = {name: encoded[output] for output, name in self.links.pairs if output in encoded}
        rows, length = known["encoder_hidden_states"].shape[:2]
        if not (start := self._setting_as_list("decoder_start_token_id") or self._setting_as_list("bos_token_id")):
            raise InputError(
                "The folder's config.json has no decoder_start_token_id, so decoding cannot start. "
                "Add it there, from the model's own config or generation_config.json."
            )
        ids = np.insert(prompt.get(DECODER_PROMPT, np.zeros((rows, 0), np.int64)), 0, start[0], axis=1)
        return known | {
            "input_ids": ids,
            "attention_mask": np.ones_like(ids),
            "encoder_attention_mask": prompt.get("attention_mask", np.ones((rows, length), np.int64)),
        }

    def _run(self, session: Session, graph: str, known: Arrays, *, is_first: bool) -> NDArray[Any]:
        """Runs one step, and returns the logits of its last position.

        `known` holds all the tokens so far, and gains the new cache.
        """
        specs, mask = self.specs[graph], known["attention_mask"]
        new = slice(None) if is_first or not _takes_a_cache(specs) else slice(-1, None)
        made = {
            "input_ids": known["input_ids"][:, new],
            "position_ids": np.maximum(np.cumsum(mask != 0, 1) - 1, 0)[:, new],
            "cache_position": np.arange(mask.shape[1])[new],
            "decoder_attention_mask": mask,
            _BRANCH: np.array([not is_first]),
        }
        feeds = {spec.name: _feed(spec, known | made, graph) for spec in specs if not spec.has_default}
        results = session.run(graph, feeds)
        # After its first step, a merged decoder returns an empty tensor for each part of the cache that is unchanged.
        known |= {name: results[out] for out, name in self.links.pairs if out in results and results[out].size}
        if LOGITS not in results:
            raise InputError(
                f"The candidate's {graph} has no output '{LOGITS}'. "
                "Convert it again from the FP32 folder, which keeps the outputs' names."
            )
        return np.array(results[LOGITS][:, -1], np.float32)

    def fixed_tokens(self) -> list[list[int]]:
        """Returns the tokens allowed at each position before the text.

        Whisper names a language, a task and a style there.
        """
        if self.encoder is None:
            return []
        forced = dict(self.settings.get("forced_decoder_ids") or ())
        if languages := list((self.settings.get("lang_to_id") or {}).values()):
            language, task = self._named_token("language", "lang_to_id"), self._named_token("task", "task_to_id")
            transcribe = (self.settings.get("task_to_id") or {}).get("transcribe")
            # As in transformers, either of those settings replaces all of the forced tokens.
            forced = {1: language, 2: task or transcribe} | (forced if language is None and task is None else {})
        if (plain := self.settings.get("no_timestamps_token_id")) is not None and plain not in forced.values():
            forced[len(forced) + 1] = plain
        forced = forced or dict(enumerate(self._setting_as_list("forced_bos_token_id"), 1))
        places = [languages if forced[place] is None else [forced[place]] for place in sorted(forced)]
        return [choices for choices in places if choices]

    def _named_token(self, setting: str, table: str) -> int | None:
        """Returns the token that Whisper's `task` or `language` names. French may be "<|fr|>", "fr" or "french"."""
        if (given := self.settings.get(setting)) is None:
            return None
        tokens = {name.strip("<|>"): int(token) for name, token in (self.settings.get(table) or {}).items()}
        name = str(given).lower().strip("<|>")
        if name not in tokens and setting == "language":
            name = import_extra("transformers.models.whisper.tokenization_whisper", "export").TO_LANGUAGE_CODE.get(name)
        if name not in tokens:
            raise InputError(
                f"The settings of {self.model.label} give the {setting} {given!r}, which {table} lacks. "
                "Correct generation_config.json or config.json in that folder."
            )
        return tokens[name]

    def _mask_logits(self, logits: NDArray[Any], choices: list[int] | None, *, is_first: bool) -> None:
        """Sets the logits of forbidden tokens to -inf: all but the `choices`, or with none the suppressed ones."""
        if choices is not None:
            logits[:, ~np.isin(np.arange(logits.shape[1]), choices)] = -np.inf
            return
        suppressed = self._setting_as_list("suppress_tokens") + (
            self._setting_as_list("begin_suppress_tokens") if is_first else []
        )
        logits[:, [token for token in suppressed if token < logits.shape[1]]] = -np.inf

    def _setting_as_list(self, key: str) -> list[int]:
        value = self.settings.get(key)
        if value is None:
            return []
        return list(value) if isinstance(value, list) else [value]


def _feed(spec: TensorSpec, known: Arrays, graph: str) -> NDArray[Any]:
    """Returns the known tensor for one input of a decoder, or zeros for a part of the cache that is not yet known."""
    if spec.name in known:
        feed = known[spec.name]
        return feed if feed.dtype.kind == "f" else feed.astype(spec.dtype, copy=False)
    if not _takes_a_cache([spec]) or not spec.shape:
        raise InputError(
            f"{graph} takes '{spec.name}', which greedy decoding does not know how to make. "
            "Convert that graph by itself, with samples that hold this input."
        )
    # A merged decoder's first step reads no cache. But TensorRT checks the shapes in the branch that is not taken,
    # where the encoder's part must be as long as its mask.
    rows, encoded = len(known["input_ids"]), known.get("encoder_hidden_states")
    length = 0 if encoded is None or grows_with_the_text(spec.name) else encoded.shape[1]
    shape = [size if isinstance(size, int) else length if axis else rows for axis, size in enumerate(spec.shape)]
    return np.zeros(shape, np.float32)


def grows_with_the_text(name: str) -> bool:
    """Returns whether a decoder's input of this name is its tokens, or its own part of the cache."""
    return name == "input_ids" or (name.startswith(CACHE_INPUTS) and ".encoder." not in name)


def _takes_a_cache(inputs: Sequence[TensorSpec]) -> bool:
    return any(spec.name.startswith(CACHE_INPUTS) for spec in inputs)


def find_generator(model: Model, graphs: Mapping[str, ir.Model]) -> Generator | None:
    """Returns the driver for a folder whose graphs are a text generator's, or None if they are something else."""
    if (settings := model.settings()) is None:
        return None
    inputs = {name: input_specs(graph) for name, graph in graphs.items()}
    taken = {name: {spec.name for spec in specs} for name, specs in inputs.items()}
    given = {name: [spec.name for spec in output_specs(graph)] for name, graph in graphs.items()}
    decoders = [name for name in graphs if LOGITS in given[name] and "input_ids" in taken[name]]
    cached = [name for name in decoders if _takes_a_cache(inputs[name])]
    reads_an_encoder = any("encoder_hidden_states" in taken[name] for name in decoders)
    is_causal = any(str(name).endswith(_CAUSAL) for name in settings.get("architectures", ()))
    if not decoders or not (cached or reads_an_encoder or is_causal):
        return None

    encoders = [name for name in graphs if name not in decoders]
    plain = [name for name in decoders if name not in cached]
    later = [name for name in cached if _BRANCH not in taken[name]]
    routes = [Route(name, name) for name in cached if name not in later]
    routes += [Route(plain[0], (later or plain)[0])] if plain else [Route(name, name) for name in later[:1]]
    unused = set(decoders) - {name for route in routes for name in route}
    if unused or len(encoders) != reads_an_encoder or not all("last_hidden_state" in given[n] for n in encoders):
        raise InputError(
            f"Cannot tell how {some(list(graphs), 8)} in {model.label} work together. Keep one copy of each graph "
            "there: an encoder if the model has one, and a merged decoder, separate ones, or both."
        )
    return Generator(model, graphs, next(iter(encoders), None), routes, settings)
