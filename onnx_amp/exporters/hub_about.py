"""Finds what a transformers model's outputs mean, so that it can be judged in its task's terms."""

from typing import Any

import transformers

from onnx_amp.exporters.hub_files import HubFiles
from onnx_amp.exporters.hub_preprocess import has_tokenizer
from onnx_amp.exporters.hub_tasks import DETECTION, SEGMENTATION, SPEECH, TAGGING, HubTask
from onnx_amp.exporters.quiet import describe_error, step
from onnx_amp.graph.metadata import About

_WORD_START = "\u2581"  # SentencePiece writes a space so.


def find_about(files: HubFiles, task: HubTask, config: Any, notes: list[str]) -> About | None:
    """Returns the task and the labels or vocabulary to store in the graph, or None if the model has no one answer."""
    if task in (DETECTION, SEGMENTATION, TAGGING):
        labels = config.id2label
        return About(task.name, [str(labels.get(index, index)) for index in range(max(labels, default=-1) + 1)])
    if task is not SPEECH:
        # Several labels at once, or a regression, have no one answer.
        has_one_answer = getattr(config, "problem_type", None) in (None, "single_label_classification")
        return About(task.name) if has_one_answer else None
    tokenizer = _load_tokenizer(files, notes)
    if tokenizer is None:
        return About(task.name, blank=config.pad_token_id)
    # Decoding drops the tokenizer's pad token, whatever the config says.
    blank = config.pad_token_id if tokenizer.pad_token_id is None else tokenizer.pad_token_id
    return About(task.name, _token_texts(tokenizer, config.vocab_size), blank)


def _load_tokenizer(files: HubFiles, notes: list[str]) -> Any:
    """Returns the tokenizer, or None with a note that says why. That is no error, since the graph is sound without."""
    why = "There is no tokenizer."
    if has_tokenizer(files):
        try:
            with step("Loading the vocabulary"):
                return transformers.AutoTokenizer.from_pretrained(files.folder, trust_remote_code=files.with_code)
        except Exception as error:
            why = describe_error(error)
    notes.append(f"The export holds no vocabulary, so its outputs cannot be read as text. {why}")
    return None


def _token_texts(tokenizer: Any, count: int) -> list[str]:
    """Returns the text of each of the first `count` tokens. A special token is empty, and a word break is a space."""
    spelt = dict.fromkeys(tokenizer.all_special_tokens, "")
    if delimiter := getattr(tokenizer, "word_delimiter_token", None):
        spelt[str(delimiter)] = " "
    pieces = {index: spelt.get(token, token) for token, index in tokenizer.get_vocab().items()}
    return [pieces.get(index, "").replace(_WORD_START, " ") for index in range(count)]
