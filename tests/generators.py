"""Tiny generators, in folders as Optimum writes them: one attention layer with one head, and no tokenizer."""

import json

import numpy as np

from tests.graphs import normal, parse, saved, weight, with_names

WIDTH, VOCABULARY, END = 16, 64, 1
PROMPTS = {
    "input_ids": np.random.default_rng(0).integers(2, VOCABULARY, (8, 5)),
    "attention_mask": np.int64(np.arange(5) < np.array([5, 5, 3, 4, 5, 2, 5, 5])[:, None]),
}
_IDS = "int64[batch_size,sequence_length] input_ids"
_LOGITS = f"float[batch_size,sequence_length,{VOCABULARY}] logits"


def _cache(kind, length, *parts):
    return ", ".join(f'float[batch_size,1,"{length}",{WIDTH}] "{kind}.0.{part}"' for part in parts)


def _weights(**changes):
    layers = {name: weight(WIDTH, WIDTH, seed) for seed, name in enumerate(["wq", "wk", "wv", "xk", "xv", "we"])}
    head = 4 * weight(WIDTH, VOCABULARY)
    constants = {"table": normal(VOCABULARY, WIDTH), "head": head, "ones": np.ones(WIDTH), "second": [1]}
    return layers | constants | {"heads": [1, 2], "fill": -1e9, "zero": 0.0} | changes


def _model(text, **changes):
    return with_names(parse(text, **{name: array for name, array in _weights(**changes).items() if name in text}))


def _project(name, source, matrix, tag=""):
    return f"{tag}{matrix}_out = MatMul({source}, {matrix}) {name} = Unsqueeze({tag}{matrix}_out, second)"


def _attend(tag, keys, values, mask=None):
    masked = f"{tag}s"
    hide = f"{tag}b = Cast<to=9>({mask}) {tag}u = Unsqueeze({tag}b, heads) {tag}m = Where({tag}u, {masked}, fill)"
    return f"""{tag}t = Transpose<perm=[0,1,3,2]>({keys}) {masked} = MatMul({tag[0]}q, {tag}t) {hide if mask else ""}
        {tag}p = Softmax({f"{tag}m" if mask else masked})
        {tag}a = MatMul({tag}p, {values}) {tag}o = Squeeze({tag}a, second)"""


def _decoder(tag, outputs, *, has_past, crosses):
    """Its tensors start with `tag`. `outputs` name the logits and each part of the new cache."""
    logits, keys, values, *encoder = outputs
    part = "decoder." if crosses else ""
    lines = [f"{tag}e = Gather(table, input_ids) {tag}n = LayerNormalization({tag}e, ones)"]
    lines.append(_project(f"{tag}q", f"{tag}n", "wq", tag))
    for name, matrix, kind in (keys, "wk", "key"), (values, "wv", "value"):
        lines.append(_project(f"{tag}{kind}" if has_past else name, f"{tag}n", matrix, tag))
        lines += [f'{name} = Concat<axis=2>("past_key_values.0.{part}{kind}", {tag}{kind})'] if has_past else []
    lines.append(_attend(f"{tag}1", keys, values, None if crosses else "attention_mask"))
    terms = [f"{tag}e", f"{tag}1o"]
    if crosses:
        if has_past:
            encoder = ['"past_key_values.0.encoder.key"', '"past_key_values.0.encoder.value"']
        else:
            lines += [
                _project(name, "encoder_hidden_states", m, tag) for name, m in zip(encoder, ("xk", "xv"), strict=True)
            ]
        lines.append(_attend(f"{tag}2", *encoder, "encoder_attention_mask"))
        terms.append(f"{tag}2o")
    lines.append(
        f"{tag}r = Sum({', '.join(terms)}) {tag}z = LayerNormalization({tag}r, ones) {logits} = MatMul({tag}z, head)"
    )
    return " ".join(lines)


def _finish(folder, graphs, **config):
    folder.mkdir(parents=True, exist_ok=True)
    for name, model in graphs.items():
        saved(model, folder / name)
    (folder / "config.json").write_text(json.dumps({"eos_token_id": END, **config}))
    (folder / "notes.txt").write_text("It goes along.")
    return folder


def causal(folder, **changes):
    """`changes` replace its weights."""
    parts, mask = ("key", "value"), 'int64[batch_size,"past_sequence_length + sequence_length"] attention_mask'
    body = _decoder("d", ["logits", '"present.0.key"', '"present.0.value"'], has_past=True, crosses=False)
    text = f"""g ({_IDS}, {mask}, {_cache("past_key_values", "past_sequence_length", *parts)})
        => ({_LOGITS}, {_cache("present", "past_sequence_length + sequence_length", *parts)}) {{ {body} }}"""
    return _finish(folder, {"model.onnx": _model(text, **changes)})


def encoder_decoder(folder, *, separate=True, merged=True, **changes):
    own, other = ("decoder.key", "decoder.value"), ("encoder.key", "encoder.value")
    hidden = f"float[batch_size,encoder_sequence_length,{WIDTH}]"
    given = f"{_IDS}, int64[batch_size,encoder_sequence_length] encoder_attention_mask"
    past = f"{_cache('past_key_values', 'past_decoder_sequence_length', *own)}, "
    past += _cache("past_key_values", "encoder_sequence_length", *other)
    grown, fixed = _cache("present", "total_length", *own), _cache("present", "encoder_length_out", *other)
    names = ["logits", *(f'"present.0.{part}"' for part in (*own, *other))]
    texts = {
        "encoder_model.onnx": f"""g (int64[batch_size,encoder_sequence_length] input_ids,
            int64[batch_size,encoder_sequence_length] attention_mask) => ({hidden} last_hidden_state) {{
            e = Gather(table, input_ids) h = MatMul(e, we) last_hidden_state = LayerNormalization(h, ones) }}"""
    }
    if separate:
        first, later = (_decoder("d", names, has_past=has_past, crosses=True) for has_past in (False, True))
        texts["decoder_model.onnx"] = (
            f"g ({given}, {hidden} encoder_hidden_states) => ({_LOGITS}, {grown}, {fixed}) {{ {first} }}"
        )
        texts["decoder_with_past_model.onnx"] = f"g ({given}, {past}) => ({_LOGITS}, {grown}) {{ {later} }}"
    if merged:
        branches = []
        for tag, branch in ("y", "then"), ("f", "else"):
            inner = [f"{tag}_out{n}" for n in range(5)]
            body = _decoder(tag, inner, has_past=tag == "y", crosses=True)
            body += "".join(f" {n} = Constant<value=float[0,1,1,{WIDTH}] {{}}>()" for n in inner[3:] if tag == "y")
            declared = ", ".join(f"float[{'?,?,?,?' if n else '?,?,?'}] {name}" for n, name in enumerate(inner))
            branches.append(f"{branch}_branch = {tag} () => ({declared}) {{ {body} }}")
        texts[
            "decoder_model_merged.onnx"
        ] = f"""g ({given}, {hidden} encoder_hidden_states, {past}, bool[1] use_cache_branch)
            => ({_LOGITS}, {grown}, {fixed}) {{ {", ".join(names)} = If(use_cache_branch) <{", ".join(branches)}> }}"""
    graphs = {name: _model(text, **changes) for name, text in texts.items()}
    return _finish(folder, graphs, decoder_start_token_id=0, is_encoder_decoder=True)


def with_tokenizer(folder):
    """Adds a tokenizer whose words are w2 to w63. Each word's token is its number."""
    words = ["<pad>", "</s>", *(f"w{token}" for token in range(2, VOCABULARY))]
    model = {"type": "WordLevel", "vocab": {word: token for token, word in enumerate(words)}, "unk_token": "<pad>"}
    tokenizer = {"version": "1.0", "added_tokens": [], "pre_tokenizer": {"type": "WhitespaceSplit"}, "model": model}
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "pad_token": "<pad>", "eos_token": "</s>"}
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    (folder / "tokenizer_config.json").write_text(json.dumps(settings | {"model_max_length": 16}))
    return folder
