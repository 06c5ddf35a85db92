import numpy as np
import pytest

import jdet
from jdet.boxes import Detections, pairwise_iou
from jdet.inference import Suppression
from jdet.inference.tiles import detect_in_tiles, tile_starts
from tests.helpers import TINY


@pytest.mark.parametrize("length", [1, 639, 640, 641, 1152, 1153, 4000])
def test_whole_tiles_cover_the_image_and_overlap(length):
    starts = tile_starts(length, 640)
    assert starts[0] == 0 and starts[-1] == max(length - 640, 0)
    assert all(0 < step <= 512 for step in np.diff(starts))


def test_tiles_find_once_what_the_whole_image_loses(pretrained, shared):
    with np.load(shared / "reference/yolov5n-step.npz") as reference:
        picture, (surest, *_) = reference["images"][2], reference["detections_image2"]
    large = np.full((1400, 1800, 3), 114, np.uint8)
    large[590:846, 780:1036] = picture
    wanted = surest[None, :4] + [780, 590, 780, 590]

    def matches(**options):
        (prediction,) = jdet.predict(pretrained, large, image_size=256, **options)
        boxes = [
            found.box
            for found in prediction.detections
            if found.label == pretrained.names[int(surest[5])]
        ]
        return (pairwise_iou(np.reshape(boxes, (-1, 4)), wanted) > 0.6).sum()

    assert (matches(), matches(tile=400)) == (0, 1)


class SeesOnlyTiles:
    """Finds the bright rectangle exactly, in any view but the whole image."""

    config = TINY

    def __call__(self, pixels, *_):
        rows, columns = np.nonzero(pixels[..., 0])
        if len(pixels) > 100 or not len(rows):
            return Detections(np.zeros((0, 4), np.float32), np.zeros(0), np.zeros(0, int))
        box = [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]
        return Detections(np.float32([box]), np.array([0.9]), np.array([2]))


@pytest.mark.parametrize("left", range(0, 201, 25))
def test_an_object_across_a_seam_is_found_whole_and_once(left):
    image = np.zeros((180, 260, 3), np.uint8)
    image[85:95, left : left + 60] = 255
    found = detect_in_tiles(SeesOnlyTiles(), image, 100, Suppression())
    np.testing.assert_allclose(found.xyxy, [[left, 85, left + 60, 95]])
    assert found.labels.tolist() == [2]
