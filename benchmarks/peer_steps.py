"""The peer's side of `benchmarks.steps`, run in the peer's interpreter through its public classes.

Stock is float32 on a CPU, and AMP or float16 on a GPU. Tuned adds channels-last; on a CPU also
bfloat16 autocast if it has the instructions, and on a GPU a CUDA graph for inference.
"""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import yaml
import yolov5
from yolov5.models.yolo import DetectionModel
from yolov5.utils.loss import ComputeLoss
from yolov5.utils.torch_utils import ModelEMA

from benchmarks.workload import CLASSES, HAS_BFLOAT16, labelled_batch, run_job

HOME = Path(yolov5.__file__).parent
IS_TUNED, ON_GPU = sys.argv[-1] == "tuned", torch.cuda.is_available()
IS_NARROW = IS_TUNED and HAS_BFLOAT16 and not ON_GPU
DEVICE = "cuda" if ON_GPU else "cpu"
LAYOUT = torch.channels_last if IS_TUNED else torch.contiguous_format


def _prepare(model: str, size: int, batch: int) -> tuple[Any, Any, Any]:
    network = DetectionModel(str(HOME / "models" / f"{model}.yaml"), nc=CLASSES).to(DEVICE)
    images, rows = (torch.from_numpy(array).to(DEVICE) for array in labelled_batch(batch, size))
    return network, images.permute(0, 3, 1, 2).contiguous(memory_format=LAYOUT), rows


def _waiting(call: Callable[[], Any]) -> Callable[[], Any]:
    return (lambda: (call(), torch.cuda.synchronize())) if ON_GPU else call


def _training_step(model: str, size: int, batch: int) -> Callable[[], Any]:
    network, images, rows = _prepare(model, size, batch)
    network = network.to(memory_format=LAYOUT).train()
    network.hyp = yaml.safe_load((HOME / "data/hyps/hyp.scratch-low.yaml").read_text())
    loss, average = ComputeLoss(network), ModelEMA(network)
    optimizer = torch.optim.SGD(network.parameters(), 1e-4, 0.937, nesterov=True)

    def call() -> None:
        with torch.autocast(DEVICE, enabled=ON_GPU or IS_NARROW):
            total = loss([level.float() for level in network(images)], rows)[0]
        total.backward()
        torch.nn.utils.clip_grad_norm_(network.parameters(), 10)
        optimizer.step()
        optimizer.zero_grad()
        average.update(network)

    return _waiting(call)


def _inference(model: str, size: int, batch: int) -> Callable[[], Any]:
    network, images, _ = _prepare(model, size, batch)
    network = network.fuse().eval().to(memory_format=LAYOUT)
    if ON_GPU:
        network, images = network.half(), images.half()

    def call() -> None:
        with torch.no_grad(), torch.autocast("cpu", enabled=IS_NARROW):
            network(images)

    if not (ON_GPU and IS_TUNED):
        return _waiting(call)
    call()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        call()
    return _waiting(lambda _tensors_kept_alive=call: graph.replay())  # type: ignore[misc]


if __name__ == "__main__":
    run_job(_training_step, _inference)
