"""Exports a transformers generator whole: its graphs, with their cache, and the files that go beside them."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import transformers
from transformers.models.auto import modeling_auto as auto

from onnx_amp.errors import InputError
from onnx_amp.exporters.captured import CapturedWhole, ExpectedGeneration, Feeds
from onnx_amp.exporters.hub_files import HubFiles
from onnx_amp.exporters.hub_load import load_model
from onnx_amp.exporters.hub_tasks import SPEECH, TEXT_GENERATION, HubTask, architecture_of
from onnx_amp.exporters.quiet import blamed_on_input, step
from onnx_amp.exporters.torch_eval import eval_copy, fp32_inference
from onnx_amp.exporters.torch_original import PYTORCH, running_original
from onnx_amp.exporters.whole_causal import describe_causal, expected_causal_generation
from onnx_amp.exporters.whole_graph import trace_graph
from onnx_amp.exporters.whole_layout import CAUSAL, DECODER, DECODER_WITH_PAST, ENCODER, GENERATION_CONFIG
from onnx_amp.exporters.whole_seq2seq import describe_seq2seq, expected_seq2seq_generation
from onnx_amp.options.declared import ExportOptions

# These map each task to the model types that its loader knows.
_CAUSAL_TASKS = {TEXT_GENERATION: auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES}
_SEQ2SEQ_TASKS = {
    HubTask("text2text-generation", "AutoModelForSeq2SeqLM"): auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
    HubTask(SPEECH.name, "AutoModelForSpeechSeq2Seq"): auto.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING_NAMES,
    HubTask("image-to-text", "AutoModelForImageTextToText"): auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
}


@dataclass(frozen=True)
class TorchGenerator:
    model: Any
    task: HubTask
    name = PYTORCH

    def generation(self, prompt: Feeds) -> ExpectedGeneration:
        with running_original():
            expected = expected_causal_generation if self.task is TEXT_GENERATION else expected_seq2seq_generation
            return expected(self.model, prompt)


def load_generator(files: HubFiles, options: ExportOptions) -> TorchGenerator:
    task = _generating_task(files, options.task)
    return TorchGenerator(eval_copy(load_model(files, task).model), task)


def trace_whole_model(files: HubFiles, options: ExportOptions) -> CapturedWhole:
    original = load_generator(files, options)
    model, task = original.model, original.task
    with fp32_inference():
        with step("Running the model in PyTorch"), blamed_on_input(f"{type(model).__name__} cannot be exported whole"):
            specs, generations = describe_causal(model) if task is TEXT_GENERATION else describe_seq2seq(model, files)
        graphs = {name: trace_graph(name, model, spec, options.opset) for name, spec in specs.items()}
    # An older checkpoint has its generation settings in config.json alone.
    beside = {GENERATION_CONFIG: model.generation_config.to_json_string().encode()}
    with blamed_on_input(f"Cannot read {files.location}"):
        beside |= {path.name: path.read_bytes() for path in files.companions()}
    return CapturedWhole(graphs, generations, beside, task.name, files.commit, original)


def graph_names(files: HubFiles) -> list[str]:
    return [ENCODER, DECODER, DECODER_WITH_PAST] if _is_encoder_decoder(files.settings("config.json")) else [CAUSAL]


def _generating_task(files: HubFiles, chosen: str | None) -> HubTask:
    """Returns the task that loads this model as a generator, or raises InputError if it is not one."""
    config = files.settings("config.json")
    architecture = architecture_of(config)
    tasks = [
        task
        for task, model_types in (_SEQ2SEQ_TASKS if _is_encoder_decoder(config) else _CAUSAL_TASKS).items()
        if config.get("model_type") in model_types or task.loader in config.get("auto_map", {})
    ]
    if chosen is not None and tasks:
        if task := next((task for task in tasks if task.name == chosen), None):
            return task
        raise InputError(f"With --whole, the task of {files.location} is '{tasks[0].name}', not '{chosen}'.")
    saved_as = getattr(transformers, architecture, None)
    if not tasks or (saved_as and not saved_as.can_generate()):
        raise InputError(
            f"{files.location} is a {architecture or config.get('model_type')}, which is not a causal language model "
            "or an encoder-decoder that generates text. Export it without --whole."
        )
    return tasks[0]


def _is_encoder_decoder(config: Mapping[str, Any]) -> bool:
    """Returns what the config says, or else its class's default, which a config.json may leave out."""
    kind = config.get("model_type")
    default = kind in transformers.CONFIG_MAPPING and transformers.CONFIG_MAPPING[kind].is_encoder_decoder
    return bool(config.get("is_encoder_decoder", default))
