"""One odd file, or a class that looks like labels, must not take the other images from the verdict."""

import numpy as np
import pytest

from onnx_amp.errors import InputError
from tests.samples.test_whole_media import RAMP, read, regions, save


def test_one_hot_pixel_does_not_turn_a_set_black(tmp_path):
    for index in range(4):
        save(tmp_path / f"{index}.png", (RAMP * 255).astype(np.uint16))
    save(tmp_path / "hot.png", np.where(RAMP == 1, 65535, RAMP * 255).astype(np.uint16))
    with pytest.raises(InputError, match=r"hot\.png .* most would be nearly blank"):
        read(tmp_path)


@pytest.mark.parametrize(("other", "fed"), [("face", 8), ("images", 4)])
def test_drawings_in_a_class_called_mask_are_fed(tmp_path, other, fed):
    for folder in "mask", other:
        for index in range(4):
            save(tmp_path / folder / f"{index}.png", regions(1 + index + len(folder)))
    assert len(read(tmp_path)[0]) == fed
