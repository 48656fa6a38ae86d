"""Seeded graphs whose sizes change at every step, and which declare them in every way that exporters and editors do."""

import random
import re
from copy import deepcopy
from typing import NamedTuple

import numpy as np
import onnx

from onnx_amp.graph.walk import proto_graphs
from tests.analysis.random_graphs import WIDTH, Draft

SPELLINGS = [-1, -1, -2, -7, None, "", "?", "None", "-1", "unk__1", "N", "N", "batch", "2*N", "N + 1", "floor(N/2)"]
"""Of a dynamic size. None leaves it unset. Some tools write 0 too, but ONNX Runtime does not run that."""

_ANY = "float[?,?,?]"
_CHOICE = re.compile(r"\(\((?!\()(.*?)\)\)")
_AXIS = "((0|1|2|-1|-2))"
_WINDOW = (
    'strides=[((1|2|3))], dilations=[((1|1|2))], ((pads=[0,0]|pads=[1,1]|pads=[0,1]|auto_pad="SAME_UPPER"|'
    'auto_pad="SAME_LOWER"|auto_pad="VALID"))'
)


def _integers(name, numbers):
    return f"@{name} = Constant<value_ints=[{numbers}]>()"


def _size(name, tensor, axis):
    return f"@{name} = Shape<start={axis}, end={axis + 1}>({tensor})"


def _loop(body):
    return (
        f"@ = Loop(whole_two, , a) <body = l (int64 @i, bool @g, {_ANY} @s) => (bool @h, {_ANY} @r)"
        f" {{ @h = Identity(@g) {body} }}>"
    )


_COLUMNS = f"{_integers('c', f'-1,{WIDTH}')} @f = Reshape(a, @c)"
_CHANNELS = f"{_integers('c', f'0,{WIDTH},-1')} @f = Reshape(a, @c)"

# Each step makes `@` from `a` and `b`. All have three axes, of any sizes. One of each ((this|that)) is drawn.
SIZE_STEPS = [
    "@ = ((Add|Mul|Max))(a, b)",
    "@ = Mul(a, @v)",
    "@ = MatMul(a, @w)",
    "@t = Transpose<perm=[0,2,1]>(b) @ = MatMul(a, @t)",
    "@ = Transpose<perm=[((0,2,1|1,0,2|2,0,1))]>(a)",
    f"@ = ((Softmax|LogSoftmax|Hardmax))<axis={_AXIS}>(a)",
    f"@ = LayerNormalization<axis={_AXIS}>(a, half)",
    f"{_integers('x', _AXIS)} @q = Mul(a, a) @s = ((ReduceSum|ReduceMean))(@q, @x) @e = Add(@s, eps) @r = Sqrt(@e) "
    "@ = Div(a, @r)",
    f"{_integers('x', _AXIS)} @ = ((ReduceSum|ReduceMean|ReduceMax|ReduceL2))(a, @x)",
    f"{_integers('x', _AXIS)} @r = ReduceSum<keepdims=0>(a, @x) @ = Unsqueeze(@r, ((first|second|last)))",
    f"@x = Constant<value_int={_AXIS}>() @ = CumSum(a, @x)",
    f"{_integers('s', '((1,-1,12|-1,1,12|0,-1,4|0,0,-1|-1,2,3|1,1,-1|0,-1,1|-1,3,0))')} @ = Reshape(a, @s)",
    "@f = Flatten<axis=((0|1|2|3|-1))>(a) @ = Unsqueeze(@f, ((first|second|last)))",
    f"@q = Squeeze(a) {_integers('s', '1,-1,((1|12))')} @ = Reshape(@q, @s)",
    *(
        f"{_size('n', '((a|b|z))', axis)} "
        "@s = Concat<axis=0>(((@n, last, second|second, @n, last|last, second, @n))) "
        "@ = Reshape<allowzero=((0|1))>(a, @s)"
        for axis in range(3)
    ),
    "@n = Shape<end=2>(((a|b|z))) @s = Concat<axis=0>(@n, last) @ = Reshape(a, @s)",
    f"{_size('n', 'b', 0)} {_size('m', 'b', 1)} @p = ((Mul|Add))(@n, @m) @s = Concat<axis=0>(second, @p, last) "
    "@ = Reshape(a, @s)",
    "@s = Shape(((b|z))) @ = Expand(a, @s)",
    "@s = Shape(a) @c = Cast<to=1>(@s) @p = ReduceSum(@c) @ = Mul(b, @p)",
    f"{_size('n', 'a', 1)} @e = Squeeze(@n, first) @x = Constant<value_int=0>() @d = Constant<value_int=((1|2))>() "
    f"@r = Range(@x, @e, @d) @c = Cast<to=1>(@r) @t = Unsqueeze(@c, last) @ = Add(a, @t)",
    f"@ = Concat<axis={_AXIS}>(a, ((a|b)))",
    f"@l, @r = Split<axis={_AXIS}, num_outputs=2>(a) @ = Identity(((@l|@r)))",
    f"{_integers('x', _AXIS)} {_integers('s', '((0|-1|-99))')} {_integers('e', '((99|2147483647))')} "
    f"{_integers('d', '((1|2))')} @ = Slice(a, @s, @e, @x, @d)",
    f"{_integers('x', _AXIS)} {_integers('s', '((0|-1|-99|99))')} {_integers('e', '-9999')} "
    f"{_integers('d', '((-1|-2))')} @ = Slice(a, @s, @e, @x, @d)",
    f"{_size('n', 'b', 1)} {_integers('x', _AXIS)} @ = Slice(a, first, @n, @x)",
    f"{_integers('i', '((0|-1|0,0,0))')} @ = Gather<axis={_AXIS}>(a, @i)",
    f"{_integers('r', '((1,2,1|2,1,1|1,1,3))')} @ = Tile(a, @r)",
    f"{_integers('p', '((0,1,0,0,2,0|0,0,1,0,0,0|0,0,-1,0,0,2|1,0,0,0,0,0))')} @ = Pad(a, @p, half)",
    f"@ , @i = TopK<axis={_AXIS}>(a, second)",
    f"@i = ArgMax<axis={_AXIS}>(a) @ = Cast<to=1>(@i)",
    '@ = Einsum<equation="((ijk,ijk->ijk|...k,...k->...k|ijk,ilk->ijl|ijk,ijl->ikl|ijk,lmk->ijm))">(((a, b|b, a)))',
    '@ = Einsum<equation="((ijk,ijk->ijk|...k,...k->...k|ijk,ijl->ikl))">(@g, a)',
    f"@ = ((MaxPool|AveragePool))<kernel_shape=[((2|3))], ceil_mode=((0|1)), {_WINDOW}>(a)",
    "@ = ((GlobalAveragePool|GlobalMaxPool))(a)",
    f"{_CHANNELS} @ = Conv<group=3, {_WINDOW}>(@f, @k)",
    f"{_CHANNELS} @ = ConvTranspose<group=3, {_WINDOW}>(@f, @k)",
    f"{_CHANNELS} @ = InstanceNormalization(@f, @v, @v)",
    "@s = Constant<value_floats=[1.0, 1.0, ((2.0|0.5|1.5|0.7|1.1666666|0.8333333))]>() "
    '@ = Resize<mode="((nearest|linear))">(a, , @s)',
    "@n = Shape<end=2>(a) @m = Shape<start=2>(b) @s = Concat<axis=0>(@n, @m) "
    '@ = Resize<keep_aspect_ratio_policy="((stretch|stretch|not_larger))">(a, , , @s)',
    f"{_COLUMNS} @p = Gemm<transA=1>(@f, @f) @ = Unsqueeze(@p, first)",
    "@ = Reshape(a, fed_shape)",
    "@ = ReduceSum(a, fed_axes)",
    "@ = Tile(a, fed_repeats)",
    f"@ = If(flag) <then_branch = t () => ({_ANY} @t) {{ @t = Concat<axis={_AXIS}>(a, a) }},"
    f" else_branch = e () => ({_ANY} @e) {{ @e = Identity(((a|b))) }}>",
    _loop(f"@r = Concat<axis={_AXIS}>(@s, @s)"),
    _loop("@r = Transpose<perm=[((1,0,2|1,2,0))]>(@s)"),
    _loop("@m = ReduceSum(@s, ((first|second|last))) @t = Tanh(@m) @r = Add(@t, b)"),
    "@e, @ = Scan(half, a) <num_scan_inputs=1, scan_input_axes=[((0|1|-1))], scan_output_axes=[((0|1|-1))], "
    "body = s (float @s, float[?,?] @x) => (float @r, float[?,?] @y) { @r = Identity(@s) @y = Mul(@x, @s) }>",
]
_DEFAULTS = {"fed_shape": [-1, 1, WIDTH], "fed_axes": [-1], "fed_repeats": [1, 1, 1]}
FED = {"fed_shape": np.array([1, -1, 2]), "fed_axes": np.array([1]), "fed_repeats": np.array([1, 3, 1])}
"""What can be fed in place of those defaults."""


class Sized(NamedTuple):
    declared: onnx.ModelProto
    """As a user might bring it."""
    plain: onnx.ModelProto
    """The same graph, which declares nothing false and so runs at any size."""
    dynamic_axes: list[int]


def sized_graph(seed):
    """Its inputs are x and z, built at [2, 3, 12] and declared alike, a flag, and some that have defaults."""
    draft, values = Draft(seed, {"g": (1, 1, WIDTH)}, _DEFAULTS), ["z", "x"]
    rng, lines = draft.rng, []
    steps = ["@ = Mul(x, @v)", *rng.choices(SIZE_STEPS, k=rng.randint(1, 4))]
    for index, step in enumerate([*steps, "@ = ReduceSum(a, ((first|second|last)))"]):
        drawn = _CHOICE.sub(lambda options: rng.choice(options[1].split("|")), step)
        lines.append(draft.written(drawn, f"n{index}_", values))
        values.append(f"n{index}_")
    axes = rng.choice([[0, 1], [0, 1], [1], [0], [0, 1, 2], []])
    sizes = ",".join("?" if axis in axes else str(size) for axis, size in enumerate((2, 3, WIDTH)))
    fed = "".join(f", int64[{len(value)}] {name}" for name, value in _DEFAULTS.items() if name in " ".join(lines))
    inputs = f"float[{sizes}] x, float[{sizes}] z, bool flag{fed}"
    plain = draft.model(inputs, f"{_ANY} {values[-1]}", lines, opset=20)
    return Sized(misdeclared(plain, seed), plain, axes)


def respelt(model, seed, choices=SPELLINGS):
    """Returns a copy whose inputs have their dynamic sizes in other spellings. Inputs spell the same axis alike."""
    rng, copy = random.Random(seed), deepcopy(model)
    spellings = rng.choice([rng.choices(choices, k=8), [rng.choice(choices)] * 8])
    for value in copy.graph.input:
        for size, spelling in zip(value.type.tensor_type.shape.dim, spellings, strict=False):
            if not size.HasField("dim_value"):
                _spell(size, spelling)
    return copy


def misdeclared(model, seed):
    """Returns a copy that is respelt, and may have the stale shapes that a graph editor leaves."""
    rng, copy = random.Random(seed), respelt(model, seed, [*SPELLINGS, 0, 0])
    if rng.random() < 0.5:
        for graph in proto_graphs(copy):
            inner = [node.output[0] for node in graph.node if node.output[0].endswith("_")]
            stale = [onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [1] * 3) for name in inner]
            if graph is copy.graph:
                graph.output.extend(info for info in stale[:-1] if rng.random() < 0.4)
            graph.value_info.extend(info for info in stale if info.name not in {end.name for end in graph.output})
            for info in (*graph.value_info, *graph.output, *(() if graph is copy.graph else graph.input)):
                for size in info.type.tensor_type.shape.dim:
                    _spell(size, rng.choice([1, 2, 3, WIDTH, -1, "N"]))
    return copy


def _spell(size, spelling):
    size.Clear()
    if spelling is not None:
        setattr(size, "dim_value" if isinstance(spelling, int) else "dim_param", spelling)
