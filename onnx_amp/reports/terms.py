"""Explains the terms that a report uses. A reader is shown only those that are on the page."""

import re
from collections.abc import Iterable, Iterator

from onnx_amp.reports.section import Block, Table

MEANINGS = {
    "drift": "the outputs' error against FP32's, over their size (relative L2)",
    "budget": "the limits to meet, which --max-drift and --metric set",
    "stress input": "a made-up extreme input, such as silence or a white frame",
    "held-out": "not used in the search for a plan, and so a fair test of it",
    "emulated": "the CPU rounded each tensor, to 16 bits or fewer, as a GPU would; an engine may differ",
    "overflow": "a value too large for 16 bits (past 65,504 in FP16), which becomes infinite",
    "not run": "the check could not be made or decided here, and does not count as passed",
    "kv cache": "the keys and values that a generator keeps from one token to the next",
    "quantised": "stored in 8 bits or fewer, with a scale",
    "near tie": "a choice so close in FP32 that any rounding may change it",
    "accumulator": "the running sum in a matrix product, which a GPU may keep in FP16",
    "multiply-accumulate": "one step of a matrix product or a convolution: most of the work",
    "deny list": "the op types that stay FP32 unless --lower-ops names them",
    "validate-engine": "the stage that runs the engine on a GPU and compares it with FP32",
    "engine audit": "checks that TensorRT kept each node in the type that was planned",
    "kernel": "one GPU program of an engine, often the work of several nodes",
    "opset": "the version of ONNX's operators, which your runtime must support",
    "compute capability": "NVIDIA's number for a generation of GPUs",
    "unpadded-drift": "the drift without the padded positions",
    "mismatch": "the share of an integer, boolean or string output that changed",
    "worst-part": "the drift of the worst sample, channel or position, taken by itself",
    "clear-flips": "the predictions that changed although FP32's choice was clear",
    "worst-drift": "the drift of the worst sample",
    "max-error": "the largest difference from FP32 in any one value",
    "cosine": "how well the output keeps FP32's direction; 1 is exact",
    "top1": "how often the best class is the same as FP32's",
    "top5": "how many of FP32's five best classes are still among the five best",
    "next-token": "how often the most likely token is the same as FP32's",
    "kl": "how far the probabilities are from FP32's (KL divergence); 0 is exact",
    "few-shot": "accuracy when each class is learnt from a few labelled embeddings",
    "boxes-lost": "FP32's confident boxes that the converted model no longer finds",
    "boxes-gained": "boxes that only the converted model finds",
    "boxes-moved": "boxes that both models find, but no longer in the same place",
    "box-shift": "how far a box moves, on average",
    "score-change": "how much a box's score changes",
    "clear-boxes": "boxes that were lost or gained although their scores left no doubt",
    "faint-boxes": "boxes with low scores that were lost or gained",
    "class-change": "how much the scores of the worst class change",
    "map": "mean average precision against your labelled boxes",
    "map-vs-fp32": "mean average precision, with FP32's boxes as the truth",
    "iou": "how well each class's pixels overlap FP32's (intersection over union)",
    "clear-iou": "that overlap without the pixels that were near ties in FP32",
    "stray-pixels": "changed pixels that a slightly moved border does not explain",
    "miou": "the mean overlap of each class with your labelled masks",
    "strings-changed": "the texts that differ from FP32's; one near tie can change all the rest",
    "word-error": "the share of words that differ from FP32's",
    "char-error": "the share of characters that differ from FP32's",
    "clear-char-error": "the share of characters that changed although FP32's choice was clear",
    "wer": "the word error rate against your transcripts",
    "cer": "the character error rate against your transcripts",
    "neighbours": "how many of each sample's nearest embeddings are the same as in FP32",
    "recall": "how often a sample's nearest embeddings include one with its label",
    "embedding-drift": "the embeddings' error, beside how much they differ among themselves",
    "mean-cosine": "how well the embeddings keep FP32's direction, on average; 1 is exact",
    "worst-cosine": "how well the worst embedding keeps FP32's direction; 1 is exact",
    "mistaken-embeddings": "embeddings that are now nearer to another input's than to their own",
    "same-token": "how often the model picks FP32's token, given FP32's text so far",
    "clear-tokens": "the tokens that changed although FP32's choice was clear",
    "mean-kl": "how far the tokens' probabilities are from FP32's, on average; 0 is exact",
    "worst-kl": "how far the tokens' probabilities are from FP32's at the worst step",
    "answers-changed": "the share of answers that can be expected to differ from FP32's",
    "clear-answers": "the answers that changed although FP32's choice was clear",
    "sample-drift": "the drift of the worst sample's scores",
    "score-drift": "the drift of the scores that the answers are read from",
    "class-drift": "the error in the scores of the worst class, over their size",
    "scale-change": "how much larger or smaller the scores became as a whole",
    "ndcg": "how well the passages are ordered for each query; 100% is best",
    "exact-match": "how often the answer's text is exactly right",
    "f1": "the overlap of the words or entities found with the right ones",
    "ndcg-vs-fp32": "how well the passages keep FP32's order",
    "exact-match-vs-fp32": "how often the answer's text is the same as FP32's",
    "f1-vs-fp32": "the overlap of the words or entities found with FP32's",
    "psnr": "how close the pictures are to FP32's; above 50 dB, under one grey level",
    "worst-psnr": "how close the worst picture is to FP32's, in dB; higher is closer",
    "level-change": "the largest change in one pixel, in grey levels",
    "patch-change": "the change in the worst small square of pixels, in grey levels",
}


def glossary(sentence: str, blocks: Iterable[Block]) -> Iterator[Block]:
    """Yields a table of the terms that the sentence or the blocks use. Flags and paths are not uses."""
    page = f"{sentence} {' '.join(_words_of(block) for block in blocks)}".casefold()
    used = [term for term in MEANINGS if term in page and re.search(rf"(?<![\w/.'-]){term}s?(?![\w/-]|\.\w)", page)]
    if used:
        yield Table(("Term", "Meaning"), [(term, MEANINGS[term]) for term in used], self_evident=True)


def _words_of(block: Block) -> str:
    if isinstance(block, Table):
        rows = block.rows if block.self_evident else [block.columns, *block.rows]
        return " ".join(cell for row in rows for cell in row)
    return block if isinstance(block, str) else ""
