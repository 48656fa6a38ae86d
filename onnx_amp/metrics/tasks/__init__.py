"""Gives verdicts in a task's own terms: boxes, masks, strings, neighbours, orders, answers, entities and pictures."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

from onnx_amp.errors import InputError
from onnx_amp.metrics.tasks import (
    classification,
    detection,
    embeddings,
    entities,
    generation,
    pictures,
    questions,
    ranking,
    segmentation,
    transcription,
)
from onnx_amp.metrics.tasks.reading import Reading, TaskHints
from onnx_amp.options.choices import TaskName
from onnx_amp.runtimes.runner import Arrays
from onnx_amp.samples.sample import Sample
from onnx_amp.text import some

_Reader = Callable[[TaskHints], Reading | None]

_READERS: dict[TaskName, _Reader] = {
    TaskName.DETECTION: detection.read,
    TaskName.SEGMENTATION: segmentation.read,
    TaskName.SPEECH: transcription.read,
    TaskName.OCR: transcription.read,
    TaskName.FEATURES: embeddings.read,
    TaskName.SIMILARITY: embeddings.read,
    TaskName.IMAGE_FEATURES: embeddings.read,
    TaskName.QUESTION_ANSWERING: questions.read,
    TaskName.RANKING: ranking.read,
    TaskName.IMAGE_TO_IMAGE: pictures.read,
}
_OPTIONAL_READERS: dict[TaskName, _Reader] = {
    TaskName.AUDIO_CLASSIFICATION: classification.read,
    TaskName.IMAGE_CLASSIFICATION: classification.read,
    TaskName.TEXT_CLASSIFICATION: classification.read,
    TaskName.TOKEN_CLASSIFICATION: entities.read,
    TaskName.FILL_MASK: generation.read,
    TaskName.TEXT_GENERATION: generation.read,
}
"""If one of these tasks cannot read the outputs, that is no error, and they are judged element by element."""


def recognise(
    hints: TaskHints, asked: TaskName | None, runs: Callable[[], Iterable[tuple[Sample, Arrays]]]
) -> Reading | None:
    """Returns the task that was asked for, or that the model's metadata names, or else the first that fits.

    `runs` yields each sample with the FP32 model's outputs. A task that finds nothing in any of them has nothing to
    judge, and replaces no limit.
    """
    stated = next((name for name in TaskName if name == hints.about.task), None)
    named = asked or stated
    known = _READERS | _OPTIONAL_READERS
    readers = list(dict.fromkeys(read for name, read in known.items() if named in (None, name)))
    if named is TaskName.TEXT_CLASSIFICATION:  # A reranker's config calls it a classifier of one class.
        readers.append(ranking.read)
    told = "as --task says" if asked else "as the model's metadata says" if stated else None
    hints = replace(hints, task=named, is_asked=asked is not None)

    def seen() -> Iterator[TaskHints]:
        return (hints.of_run(sample, reference, told) for sample, reference in runs())

    first = next(seen(), None) if readers else None
    if first is None:
        return None
    reading = _first_with_findings(readers, seen())
    if reading is None and asked in _READERS:
        found = some([f"{name}: {list(output.shape)}" for name, output in first.outputs.items()], 6) or "no tensors"
        raise InputError(
            f"--task {asked}: the outputs are in no layout that this task reads. They are {found}. "
            "Choose another --task, or give --task none to compare them value by value."
        )
    return reading.survey(reading, seen()) if reading and reading.survey else reading


def _first_with_findings(readers: list[_Reader], seen: Iterator[TaskHints]) -> Reading | None:
    """Returns the first reading that finds something in a sample, or else the last one that finds nothing."""
    reading = None
    for hints in seen:
        reading = next(filter(None, (read(hints) for read in readers)), reading)
        if reading and reading.has_findings:
            break
        # An output with no rows in it shows little of its layout, so a later sample may be read better.
        if reading is None and all(output.size for output in hints.outputs.values()):
            break
    return reading
