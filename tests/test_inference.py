import dataclasses

import jax
import numpy as np
import pytest
from PIL import Image

import jdet
from jdet.boxes import pairwise_iou, xywh_to_xyxy, xyxy_to_xywh
from jdet.inference import Suppression, suppress
from jdet.inference.evaluation import _batches
from jdet.inference.sparse_head import likely_boxes
from jdet.models import decode
from tests.helpers import SMALLEST, TINY, random_boxes, random_detector, random_images


def naive_suppress(decoded, settings):
    xyxy, scores = xywh_to_xyxy(decoded[:, :4]), decoded[:, 4:5] * decoded[:, 5:]
    overlap, kept = pairwise_iou(xyxy, xyxy), []
    candidates = [
        (box, label)
        for box, label in np.argwhere(scores > settings.confidence)
        if settings.every_class or label == scores[box].argmax()
    ]
    for box, label in sorted(candidates, key=lambda candidate: -scores[candidate]):
        if not any(
            label == other_label and overlap[box, other] > settings.iou
            for other, other_label in kept
        ):
            kept.append((box, label))
    return np.reshape([[*xyxy[box], scores[box, label], label] for box, label in kept], (-1, 6))


@pytest.mark.parametrize(
    ("boxes", "settings"),
    [
        (900, Suppression(0.05, 0.3)),
        (500, Suppression(0.001, 0.2, 1000, every_class=True)),
        (900, Suppression(0.001, 0.6, 300, every_class=True)),
        (40, Suppression(0.1, 0.45, 7)),
    ],
)
def test_suppression_against_a_loop(boxes, settings):
    random = np.random.default_rng(boxes)
    decoded = np.float32(
        [
            np.hstack([xyxy_to_xywh(random_boxes(random, boxes)), random.random((boxes, 4))])
            for _ in range(3)
        ]
    )
    decoded[1, 20:, 4] = decoded[2, :, 4] = 0  # Images that finish early, and at once.
    kept = jax.device_get(jax.jit(suppress, static_argnums=1)(decoded, settings))
    for image in range(3):
        rows = np.column_stack([field[image] for field in kept])[kept.scores[image] > 0]
        expected = naive_suppress(decoded[image], settings)[: settings.max_detections]
        np.testing.assert_allclose(rows, expected, atol=1e-4)


@pytest.mark.parametrize(
    ("config", "share"),
    [(SMALLEST, 0.0), (SMALLEST, 1.0), (dataclasses.replace(TINY, classes=1), 0.05)],
)
def test_the_sparse_head_finds_what_the_dense_one_does(config, share):
    """`share` of the boxes are above the confidence; a level has several blocks of cells."""
    detector, images = random_detector(config), random_images(2, 96, 128, 3)
    network, variables = detector.network, detector.variables
    decoded = jax.jit(lambda *inputs: decode(network.apply(*inputs), detector.config))(
        variables, images
    )
    scores = np.asarray(decoded[..., 4:5] * decoded[..., 5:])
    confidence = np.quantile(scores.max(-1), 1 - share)
    found = jax.jit(likely_boxes, static_argnums=0)(network, variables, images, confidence)
    above = scores.max(-1) > confidence + 1e-6
    assert above.mean() == pytest.approx(share, abs=0.01)
    assert (found.scores[..., 0][~above] <= confidence + 1e-5).all()
    np.testing.assert_allclose(found.scores[above][:, 0], scores.max(-1)[above], atol=1e-5)
    np.testing.assert_allclose(found.xywh[above], decoded[above][:, :4], rtol=1e-4, atol=1e-3)
    np.testing.assert_array_equal(found.labels[above][:, 0], scores.argmax(-1)[above])


def test_boxes_are_in_the_original_pixels(pretrained, shared):
    """Against the reference's detections, for the same picture at four times the size."""
    with np.load(shared / "reference/yolov5n-step.npz") as reference:
        pixels, expected = reference["images"][0], reference["detections_image0"]
    large = Image.fromarray(pixels).resize((1024, 1024), Image.Resampling.NEAREST)
    (prediction,) = jdet.predict(pretrained, large, image_size=256)
    assert [found.label for found in prediction.detections] == [
        pretrained.names[int(c)] for c in expected[:, 5]
    ]
    overlaps = pairwise_iou(
        np.array([found.box for found in prediction.detections]), 4 * expected[:, :4]
    )
    assert overlaps.diagonal().min() > 0.9


def test_classes_are_matched_by_name():
    detector = random_detector()
    picked = detector.for_classes(["E", "b"])
    old, new = (
        d.variables["params"]["head"]["p3"]["bias"].reshape(3, -1) for d in (detector, picked)
    )
    np.testing.assert_array_equal(new, old[:, [0, 1, 2, 3, 4, 9, 6]])
    assert detector.for_classes(list("01234")).variables is detector.variables
    with pytest.raises(jdet.JdetError, match="no class named z"):
        detector.for_classes(list("abcdz"))


def test_numbers_are_names_too():
    detector = random_detector(names=list("10243"))
    picked = detector.for_classes(list("01234"))
    old, new = (
        d.variables["params"]["head"]["p3"]["bias"].reshape(3, -1) for d in (detector, picked)
    )
    np.testing.assert_array_equal(new[:, 5:], old[:, [6, 5, 7, 9, 8]])


@pytest.mark.parametrize("count", [3, 3000])
def test_batches_hold_each_image_once_and_only_large_sets_get_several_shapes(count):
    random = np.random.default_rng(0)
    size_wh = random.permuted(np.c_[np.full(count, 640), random.integers(300, 641, count)], axis=1)
    batches = _batches(size_wh)
    assert sorted(np.concatenate([images for images, _ in batches])) == list(range(count))
    for images, (size, height, width) in batches:
        assert len(images) <= size and (size_wh[images] + 16 <= (width, height)).all()
    assert len({shape for _, shape in batches}) in ([1] if count == 3 else range(3, 12))
