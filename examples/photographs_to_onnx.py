"""From labelled photographs to a pruned int8 ONNX file, and that file run without jdet.

python examples/photographs_to_onnx.py DATA WEIGHTS OUT
"""

import ast
import sys
from pathlib import Path

import numpy as np
import onnxruntime
from PIL import Image, ImageOps

import jdet


def surest_object(model: Path, photograph: Path) -> tuple[str, float]:
    """The label and score of the surest row. For all the objects, apply NMS to the rows."""
    session = onnxruntime.InferenceSession(model)
    height, width = session.get_inputs()[0].shape[2:]
    with Image.open(photograph) as image:
        upright = ImageOps.exif_transpose(image).convert("RGB")
    pixels = np.asarray(ImageOps.pad(upright, (width, height), color=(114, 114, 114)), np.float32)
    rows = session.run(None, {"images": pixels.transpose(2, 0, 1)[None] / 255})[0][0]
    scores = rows[:, 4:5] * rows[:, 5:]
    names = ast.literal_eval(session.get_modelmeta().custom_metadata_map["names"])
    return names[scores.max(0).argmax()], float(scores.max())


def main(data: str, weights: str, out: str) -> tuple[str, float]:
    """Returns what the exported model sees in a validation image."""
    trained = jdet.train(data, weights=weights, image_size=320, epochs=30, out=Path(out, "first"))
    pruned = jdet.prune(trained.best, data, keep_params=0.3, out=Path(out, "small"))
    model = jdet.export(pruned.best, out=Path(out, "small.onnx"), int8=True, data=data)
    found = surest_object(model, jdet.data.load_dataset(data).split("val").images[0])
    print(f"{model} sees: {found[0]} ({found[1]:.2f})")
    return found


if __name__ == "__main__":
    jdet.configure()
    main(*sys.argv[1:])
