"""Feeds texts through a small real tokenizer, and judges scores that a test makes up for their tokens."""

import json
import re

import numpy as np
import onnx_ir as ir

from onnx_amp.exporters.hub_files import HubFiles
from onnx_amp.exporters.hub_preprocess import HubPreprocessor
from onnx_amp.graph.interface import input_specs
from onnx_amp.graph.metadata import About
from onnx_amp.metrics.budget import Budget
from onnx_amp.metrics.comparison import Comparison
from onnx_amp.metrics.tasks import recognise
from onnx_amp.metrics.tasks.reading import TaskHints
from onnx_amp.options.choices import TaskName
from onnx_amp.samples.sources import open_samples
from tests.graphs import normal, parse, saved, weight

LETTERS = "abcdefghijklmnopqrstuvwxyz0123456789"
WORDS = [
    "who",
    "where",
    "lives",
    "in",
    "the",
    "at",
    "is",
    "it",
    "a",
    "dog",
    "new",
    "york",
    "anna",
    "works",
    "and",
    "bank",
    "of",
    "oslo",
    "she",
    "with",
    "her",
]
VOCABULARY = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *".,?'-<>/", *WORDS]
VOCABULARY += [*(letter for letter in LETTERS if letter not in WORDS), *(f"##{letter}" for letter in LETTERS)]
SIGNATURE = "g (int64[n,t] input_ids, int64[n,t] attention_mask)"


def write_tokenizer(folder, **config):
    """A word that is not among the `WORDS` is spelt in pieces."""
    folder.mkdir(exist_ok=True)
    (folder / "vocab.txt").write_text("\n".join(VOCABULARY))
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "BertTokenizer", "model_max_length": 64}')
    (folder / "config.json").write_text(json.dumps({"model_type": "bert", **config}))
    return folder


def opened(data, folder, batch_size=4):
    model = ir.from_proto(parse(SIGNATURE + " => (int64[n,t] y) { y = Add(input_ids, attention_mask) }"))
    preprocessor = HubPreprocessor(HubFiles(write_tokenizer(folder)), "text")
    return open_samples(data, input_specs(model), preprocessor=preprocessor, batch_size=batch_size)


def ids_of(*words):
    return [VOCABULARY.index(word) for word in words]


def judged(samples, model, change, *, task=None, about=None, **budget):
    """`model` gives FP32's outputs for a sample. `change` takes the sample and a copy of those, and alters the copy."""
    runs = [(sample, {name: np.float32(each) for name, each in model(sample).items()}) for sample in samples]
    reading = recognise(TaskHints(about or About(), (), None), task and TaskName(task), lambda: runs)
    limits = Budget.parse(budget.pop("precision", "fp16"), **budget)
    comparison = Comparison(limits, list(filter(None, [reading and reading.start(limits, brief=False)])))
    for sample, reference in runs:
        candidate = {name: output.copy() for name, output in reference.items()}
        change(sample, candidate)
        comparison.add(sample, reference, candidate)
    return comparison.finish("the test", samples)


def unchanged(sample, outputs):
    pass


def rounded(sample, outputs):
    for output in outputs.values():
        output[...] = output.astype(np.float16)


def noisy(size):
    def change(sample, outputs):
        for output in outputs.values():
            output += size * np.random.default_rng(len(sample.name)).standard_normal(output.shape)

    return change


def in_first(change):
    """Returns a change to each output's row for the first text alone."""

    def apply(sample, outputs):
        if re.fullmatch(r"text 0|data\[0\]", sample.items[0]):
            change(*(output[0] for output in outputs.values()))

    return apply


def shown(example):
    return [(words.model, words.text) for words in example.words]


def write_model(folder, outputs, head, width, **config):
    """Writes a tokenizer, and a model whose `head` reads `scores`, of this width for each token."""
    text = f"""{SIGNATURE} => ({outputs}) {{
        vectors = Gather(table, input_ids) hidden = MatMul(vectors, first) bent = Tanh(hidden)
        real = Cast<to=1>(attention_mask) column = Unsqueeze(real, last) kept = Mul(bent, column)
        scores = MatMul(kept, second) {head} }}"""
    weights = {"table": normal(len(VOCABULARY), 32), "first": weight(32, 32), "second": 4 * weight(32, width)}
    saved(
        parse(text, last=np.array([2]), along=np.array([1]), **weights),
        write_tokenizer(folder, **config) / "model.onnx",
    )
    return folder


def sentences(count):
    random = np.random.default_rng(0)
    return [" ".join(random.choice(WORDS, 4 + n % 3)) for n in range(count)]


def write_reranker(folder):
    """Each of these writes a model's folder, and its labelled samples beside that."""
    texts = sentences(32)
    rows = [f"{texts[n // 4]},{text},{n % 4 // 2}" for n, text in enumerate(texts)]
    (folder.parent / "pairs.csv").write_text("\n".join(["query,passage,relevance", *rows]))
    return write_model(folder, "float[n,1] logits", "logits = ReduceSum<keepdims=0>(scores, along)", 1)


def write_reader(folder):
    rows = [{"question": "who is it", "context": text, "answers": text.split()[:2]} for text in sentences(32)]
    (folder.parent / "questions.jsonl").write_text("\n".join(map(json.dumps, rows)))
    head = "a, b = Split<axis=2, num_outputs=2>(scores) start_logits = Squeeze(a, last) end_logits = Squeeze(b, last)"
    return write_model(folder, "float[n,t] start_logits, float[n,t] end_logits", head, 2)


def write_tagger(folder):
    rows = [{"tokens": words, "ner_tags": ["B-PER"] * len(words)} for words in map(str.split, sentences(32))]
    (folder.parent / "sentences.jsonl").write_text("\n".join(map(json.dumps, rows)))
    config = {"architectures": ["BertForTokenClassification"], "id2label": {0: "O", 1: "B-PER", 2: "I-PER"}}
    return write_model(folder, "float[n,t,3] logits", "logits = Identity(scores)", 3, **config)
