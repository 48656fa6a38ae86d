"""`int` is shadowed where transformers defines a model, and a release that defines it elsewhere is refused."""

import pytest
import torch
from transformers.models.depth_anything import modeling_depth_anything as modeling

from onnx_amp.errors import UnavailableError
from onnx_amp.exporters.torch_sizes import sizes_kept_symbolic


@pytest.fixture
def head():
    return modeling.DepthAnythingDepthEstimationHead(modeling.DepthAnythingConfig())


def test_a_size_passes_through_the_shadow_which_is_then_removed(head):
    size = torch.fx.experimental.symbolic_shapes.ShapeEnv().create_unbacked_symint()
    with sizes_kept_symbolic(head):
        assert modeling.int(size) is size
        assert modeling.int(2.5) == 2
        assert isinstance(2, modeling.int)
    assert "int" not in vars(modeling)


def test_a_model_that_transformers_has_moved_fails_loudly(head, monkeypatch):
    monkeypatch.setattr(type(head), "__module__", "transformers.moved")
    with pytest.raises(UnavailableError, match=r"in transformers\.moved"), sizes_kept_symbolic(head):
        pass
