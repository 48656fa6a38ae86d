"""The one view of a product."""

import pytest

from onnx_amp.graph.prepare import prepare
from onnx_amp.graph.products import Product
from tests.graphs import normal, parse


def last_product(body, x, w):
    text = f"g (float{list(x)} x) => (y) {{ {body} }}"
    return Product(prepare(parse(text, w=normal(*w))).model.graph[-1])


@pytest.mark.parametrize(
    ("node", "x", "w", "result", "work"),
    [
        ("MatMul", (2, 3, 5), (5, 7), (2, 3, 7), 210),
        ("MatMul", (3, 5), (5,), (3,), 15),
        ("Gemm<transA=1>", (5, 3), (5, 7), (3, 7), 105),
        ("Gemm<transB=1>", (3, 5), (7, 5), (3, 7), 105),
        ("Conv", (1, 5, 4), (7, 5, 3), (1, 7, 2), 210),
        ("ConvTranspose", (1, 5, 4), (5, 7, 3), (1, 7, 6), 420),
        ('Einsum<equation="...ca, bc -> ...ab">', (2, 5, 3), (7, 5), (2, 3, 7), 210),
    ],
)
def test_it_finds_the_summed_axis_and_the_work(node, x, w, result, work):
    product = last_product(f"y = {node}(x, w)", x, w)
    assert product.summed_sizes(0, x) == product.summed_sizes(1, w) == [5]
    assert product.work(dict(zip((*product.operands, *product.node.outputs), (x, w, result), strict=True))) == work


@pytest.mark.parametrize(
    ("way", "source", "is_transposed"),
    [
        ("v = Identity(w)", "w", False),
        ("t = Transpose(w) v = Identity(t)", "w", True),
        ("t = Transpose(w) v = Transpose<perm=[1,0]>(t)", "w", False),
        ("v = Transpose<perm=[0,1]>(w)", "w", False),
        ("half = Cast<to=10>(w) wide = Cast<to=1>(half) v = Transpose(wide)", "half", True),
        ("v = Neg(w)", "v", False),
    ],
)
def test_it_looks_only_through_exact_copies_of_the_weights(way, source, is_transposed):
    value, transposed = last_product(f"{way} y = MatMul(x, v)", (3, 5), (5, 5)).weight_source(lambda value: True)
    assert (value.name, transposed) == (source, is_transposed)
