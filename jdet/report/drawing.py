"""Detections drawn on their image."""

import colorsys
from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from jdet.console import printable
from jdet.metrics import Detections

_GOLDEN_RATIO = 0.618  # Steps of this round the colour wheel keep neighbouring classes apart.


def draw_detections(
    pixels: np.ndarray, found: Detections, names: Sequence[str], with_scores: bool = True
) -> Image.Image:
    """The RGB pixels with a box for each detection, the surest on top, labelled unless tiny."""
    image = Image.fromarray(pixels)
    pen, line = ImageDraw.Draw(image), max(round(max(image.size) / 400), 1)
    font = ImageFont.load_default(max(7 * line, 11))
    for box, score, label in reversed(list(zip(*(field.tolist() for field in found), strict=True))):
        colour = tuple(
            round(255 * c) for c in colorsys.hsv_to_rgb(label * _GOLDEN_RATIO % 1, 0.85, 0.75)
        )
        pen.rectangle(box, outline=colour, width=line)
        text = printable(names[label]) + f" {score:.2f}" * with_scores
        _, _, width, height = font.getbbox(text)
        if max(box[2] - box[0], box[3] - box[1]) < 2 * height:  # Labels would hide such objects.
            continue
        left, top = (
            max(min(box[0], image.width - width - 2 * line), 0),
            max(box[1] - height - line, 0),
        )
        pen.rectangle((left, top, left + width + 2 * line, top + height + line), fill=colour)
        pen.text((left + line, top), text, "white", font)
    return image
