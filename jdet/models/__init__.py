"""YOLOv5 networks and their presets."""

from jdet.models.config import PRESETS, ModelConfig, preset
from jdet.models.head import Head, decode
from jdet.models.network import Backbone, Neck, YOLOv5

__all__ = ["PRESETS", "Backbone", "Head", "ModelConfig", "Neck", "YOLOv5", "decode", "preset"]
