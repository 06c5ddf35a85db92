"""`jdet.evaluate`."""

from jdet.api.training import DataSource
from jdet.data import decode_split, load_dataset
from jdet.errors import require_choice
from jdet.inference import evaluate_split, note_crowded_images
from jdet.io import ModelSource, load
from jdet.metrics import PROTOCOLS, Scores
from jdet.runtime import resolve_precision


def evaluate(
    model: ModelSource,
    data: DataSource,
    *,
    split: str = "val",
    image_size: int | None = None,
    protocol: str = "coco",
    precision: str = "auto",
) -> Scores:
    """Score a model on a split. Its classes are matched to the data's by name.

    Args:
        image_size: Default: the size that the model was trained at; 640 for a `.pt`.
        protocol: "coco" or "yolov5".
    """
    require_choice("protocol", protocol, PROTOCOLS)
    precision = resolve_precision(precision)
    dataset = load_dataset(data)
    detector = load(model).for_classes(dataset.names).with_image_size(image_size)
    labelled = dataset.split(split)
    note_crowded_images(labelled, protocol)
    return evaluate_split(
        detector, decode_split(labelled, detector.image_size), protocol, precision
    )
