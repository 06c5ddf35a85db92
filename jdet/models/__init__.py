"""YOLOv5 networks and their presets."""

from jdet.models.config import PRESETS, ModelConfig, preset
from jdet.models.head import decode
from jdet.models.network import YOLOv5

__all__ = ["PRESETS", "ModelConfig", "YOLOv5", "decode", "preset"]
