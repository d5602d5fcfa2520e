import numpy as np
import pytest
import torch
from PIL import Image

from images.pictures import distance, noise
from models import load
from tensorkiln.images import Pixels


class Invert(torch.nn.Module):
    def forward(self, x):
        return 1 - x


@pytest.mark.slow
@pytest.mark.parametrize(("is_dynamic", "resize"), [(False, (12, 8)), (True, None), (True, 8), (True, (12, 8))])
def test_an_exported_program_takes_pixels(is_dynamic, resize):
    axes = {2: torch.export.Dim.AUTO, 3: torch.export.Dim.AUTO} if is_dynamic else None
    program = torch.export.export(Invert(), (torch.zeros(1, 3, 8, 12),), dynamic_shapes=(axes,))
    pixels = noise(20, 30)
    seen = np.asarray(Image.fromarray(pixels).resize((12, 8), Image.Resampling.BILINEAR)) if resize else pixels
    (result,) = load(program, pixels=Pixels(resize=resize))({"x": pixels[None]}).values()
    assert distance(result[0], 255 - seen) <= 1
