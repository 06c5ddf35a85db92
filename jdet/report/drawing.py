"""Detections drawn on their image."""

import colorsys
import math
from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageDraw, ImageFont, ImageOps

from jdet.boxes import Detections
from jdet.console import printable

_CAPTION_SIZE = 18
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


def with_caption(picture: Image.Image, text: str) -> Image.Image:
    """The picture under a line of text."""
    captioned = ImageOps.expand(picture, (0, 2 * _CAPTION_SIZE, 0, 0), "white")
    place = (_CAPTION_SIZE // 2,) * 2
    ImageDraw.Draw(captioned).text(place, printable(text), "black", font_size=_CAPTION_SIZE)
    return captioned


def contact_sheet(pictures: Sequence[Image.Image], columns: int) -> Image.Image:
    """The pictures in rows, each in a cell that would hold any of them."""
    width, height = np.max([picture.size for picture in pictures], 0).tolist()
    rows = math.ceil(len(pictures) / columns)
    sheet = Image.new("RGB", (columns * width, rows * height), "white")
    for index, picture in enumerate(pictures):
        sheet.paste(picture, (index % columns * width, index // columns * height))
    return sheet
