"""The building paper: a SiLU baseline, sparse training, pruning and fine-tuning.

python -m recipes.building --activation mish [--data D] [--weights W] [--out DIR]
"""

import dataclasses
import json
import math
from pathlib import Path
from typing import Any

import jdet
from jdet.cli.program import run_program
from jdet.console import say
from jdet.errors import require_choice
from jdet.hosts import is_leader
from jdet.options import TrainOptions, require_within
from recipes.stages import Figures, claim_folder, measure, open_data, print_figures, reported_split

PAPER_OPTIONS: dict[str, Any] = {
    "optimizer": "adam",
    "learning_rate": 0.001,
    "final_rate": 0.1,
    "schedule": "cosine",
    "gridmask": "improved",
}
PAPER_IMAGE_SIZE = 640
PAPER_WARMUP_BIAS_RATE = 0.1
PAPER_SPARSITY = 1e-4
PAPER_SPARSE_STEPS = 100 * 784 // 16
MAX_SPARSITY, MAX_SCALE_RATE = 0.005, 10

PAPER_BASELINE = Figures(7_074_330, 14.070, 16.5, precision=0.934, recall=0.866, map50=0.896)
PAPER_SPARSE = Figures(7_074_330, 27.931, 16.5)
PAPER_PRUNED = {
    0.1: Figures(6_209_872, 12.425, 14.8),
    0.2: Figures(5_344_219, 10.731, 13.5),
    0.3: Figures(4_559_893, 9.195, 12.3),
    0.4: Figures(3_884_554, 7.873, 11.1),
    0.5: Figures(3_277_868, 6.685, 10.2),
    0.6: Figures(2_727_398, 5.606, 9.2),
    0.7: Figures(2_150_031, 4.475, 7.6),
}
# The scores after fine-tuning that the paper's text states.
PAPER_SCORES: dict[tuple[str, float], dict[str, Any]] = {
    ("mish", 0.3): {"precision": 0.944, "map50": 0.829},
    ("mish", 0.5): {"precision": 0.931, "recall": 0.734, "map50": 0.818},
    ("mish", 0.7): {"precision": 0.918, "map50": 0.823},
    ("leaky_relu", 0.3): {"recall": 0.682, "map50": 0.777},
    ("leaky_relu", 0.7): {"recall": 0.763},
}

PAPER_SIZES = {
    "model": "yolov5s-v5.0",
    "image_size": PAPER_IMAGE_SIZE,
    "epochs": 100,
    "fine_tune_epochs": 10,
}
MINIATURE_SIZES = {"model": "yolov5n", "image_size": 96, "epochs": 6, "fine_tune_epochs": 2}
MINIATURE_OPTIONS = {"learning_rate": 0.002, "accumulate": 1, "warmup_epochs": 1, "scale": 0.25}
MINIATURE_SCENES = {"train": 1120, "val": 64, "test": 64}


def sparse_settings(steps: int) -> tuple[float, float]:
    """λ and the factor on γ's rate for a sparse run; the paper's for a run as long as the paper's.

    Adam moves γ by at most the rate in a step, and by less when λ is small beside the gradient's
    noise. A shorter run needs more of both, or γ never nears zero and pruning wrecks the model.
    """
    shortness = max(PAPER_SPARSE_STEPS / steps, 1)
    return min(PAPER_SPARSITY * shortness**3, MAX_SPARSITY), min(shortness**2, MAX_SCALE_RATE)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Building:
    """Train, sparsify, prune and fine-tune YOLOv5 as the building paper does.

    Without --data, a miniature runs on generated street scenes.
    """

    activation: str = "mish"
    """For sparse training and after: silu, mish, hardswish, leaky_relu or rrelu."""
    data: Path | None = None
    """A data.yaml or a dataset folder."""
    model: str | None = None
    """A preset. Default: that of the weights, or the paper's yolov5s-v5.0."""
    weights: Path | None = None
    """A checkpoint folder or a YOLOv5 .pt for the baseline to start from."""
    out: Path | None = None
    """Gets a folder for each stage. Default: runs/building-ACTIVATION, or runs/miniature-..."""
    image_size: int | None = None
    """Default: the paper's 640."""
    epochs: int | None = None
    """Of the baseline. Default: the paper's 100."""
    sparse_epochs: int | None = None
    """Default: as many as the baseline."""
    fine_tune_epochs: int | None = None
    """Default: the paper's 10."""
    batch_size: int = 16
    """Images a step."""
    ratio: float = 0.7
    """The share of prunable channels to cut."""
    sparsity: float | None = None
    """λ. Default: the paper's 0.0001, raised for a run of fewer steps than the paper's."""
    seed: int = 0
    """Decides the initial weights, the order and the augmentation."""
    precision: str = "auto"
    """auto, float32 or bfloat16: the type of feature maps."""

    def run(self) -> dict[str, Figures]:
        """Run or resume every stage, then print and return their figures."""
        recipe = self._with_defaults()
        assert recipe.out is not None
        weights = None if self.weights is None else jdet.load(self.weights)
        dataset = open_data(self.data) if self.data else None
        settings = dataclasses.asdict(recipe) | {"out": None}
        claim_folder(recipe.out, settings, ["baseline"])
        if dataset is None:
            from jdet.data.scenes import write_street_scenes

            say("No --data was given, so this is a miniature on generated street scenes.")
            dataset = open_data(write_street_scenes(recipe.out / "scenes", MINIATURE_SCENES))
        split = reported_split(dataset)

        checkpoints = recipe._train_stages(dataset, weights, recipe.out)
        say(f"Measuring each stage on the {split} split.")
        figures = {
            name: measure(path, dataset, split, self.precision, PAPER_IMAGE_SIZE)
            for name, path in checkpoints.items()
        }
        results = {"split": split, "stages": {name: row._asdict() for name, row in figures.items()}}
        if is_leader():
            (recipe.out / "results.json").write_text(
                json.dumps(results, indent=1), encoding="utf-8"
            )
        recipe._report(figures, split)
        print(f"The pruned model is {checkpoints['fine-tuned']}.")
        return figures

    def _with_defaults(self) -> "Building":
        """The recipe with its unset options filled, and all of them checked before any work."""
        sizes = dict(PAPER_SIZES if self.data else MINIATURE_SIZES)
        if self.weights:
            sizes["model"] = None
        sizes["sparse_epochs"] = self.epochs or sizes["epochs"]
        sizes["out"] = Path("runs", f"{'building' if self.data else 'miniature'}-{self.activation}")
        unset: Any = {name: value for name, value in sizes.items() if getattr(self, name) is None}
        recipe = dataclasses.replace(self, **unset)
        require_choice("activation", recipe.activation, jdet.nn.ACTIVATIONS)
        if recipe.model is not None:
            require_choice("model", recipe.model, jdet.models.PRESETS)
        require_within(recipe, 1, math.inf, "epochs", "sparse_epochs", "fine_tune_epochs")
        require_within(recipe, 0, math.inf, "sparsity")
        jdet.pruning.planning.require_ratio(recipe.ratio)
        TrainOptions(**recipe._shared_options())
        return recipe

    def _shared_options(self) -> dict[str, Any]:
        own = {
            name: getattr(self, name) for name in ("image_size", "batch_size", "seed", "precision")
        }
        return PAPER_OPTIONS | own | ({} if self.data else MINIATURE_OPTIONS)

    def _train_stages(self, data: Any, weights: Any, out: Path) -> dict[str, Path]:
        shared = self._shared_options()
        assert self.sparse_epochs is not None

        say("Stage 1 of 4: the SiLU baseline.")
        baseline = jdet.train(
            data,
            out=out / "baseline",
            model=self.model,
            weights=weights,
            activation="silu",
            epochs=self.epochs,
            warmup_bias_rate=PAPER_WARMUP_BIAS_RATE if self.data else None,
            **shared,
        )

        steps = self.sparse_epochs * math.ceil(len(data.split("train")) / self.batch_size)
        sparsity, scale_rate = sparse_settings(steps)
        sparsity = sparsity if self.sparsity is None else self.sparsity
        say(
            f"Stage 2 of 4: sparse training with {self.activation}, for {steps:,} steps "
            f"with λ {sparsity:.2g} and γ's rate times {scale_rate:.2g} "
            f"(the paper: {PAPER_SPARSE_STEPS:,} steps with λ {PAPER_SPARSITY})."
        )
        sparse = jdet.train(
            data,
            out=out / "sparse",
            weights=baseline.best,
            activation=self.activation,
            epochs=self.sparse_epochs,
            sparsity=sparsity,
            scale_rate=scale_rate,
            **shared,
        )

        say(f"Stage 3 of 4: pruning at {self.ratio}.")
        pruned = jdet.prune(
            sparse.best, data, ratio=self.ratio, out=out / "pruned", epochs=0, **shared
        )

        say("Stage 4 of 4: fine-tuning.")
        tuning: Any = shared | {
            "epochs": self.fine_tune_epochs,
            "accumulate": 1,
            "recalibrate": True,
        }
        tuned = jdet.train(data, out=out / "fine-tuned", weights=pruned.best, **tuning)
        return {
            "baseline": baseline.best,
            "sparse": sparse.best,
            "pruned": pruned.best,
            "fine-tuned": tuned.best,
        }

    def _report(self, figures: dict[str, Figures], split: str) -> None:
        pruned = PAPER_PRUNED.get(self.ratio, Figures())
        tuned = pruned._replace(**PAPER_SCORES.get((self.activation, self.ratio), {}))
        rows = []
        for stage, paper in zip(
            figures.items(), (PAPER_BASELINE, PAPER_SPARSE, pruned, tuned), strict=True
        ):
            rows += [stage, ("  paper", paper)]
        print_figures(
            f"{self.activation}, pruned at {self.ratio}, {self.image_size} px, {split} split",
            "Stage",
            rows,
            PAPER_IMAGE_SIZE,
        )
        print(f"Pruning {_change(figures['baseline'], figures['fine-tuned'])}.")
        if tuned.map50:
            print(f"In the paper, on its own photographs, it {_change(PAPER_BASELINE, tuned)}.")
        if split == "val":
            print("With no test split, these scores are on the split that chose the models.")
        if not self.data:
            print("This miniature ran on generated scenes: its figures are not the paper's.")
        if not self.weights:
            print("The baseline was trained from scratch, because no --weights were given.")


def _change(before: Any, after: Any) -> str:
    removed, points = 1 - after.parameters / before.parameters, 100 * (after.map50 - before.map50)
    return f"removed {removed:.1%} of the parameters and changed mAP50 by {points:+.1f} points"


if __name__ == "__main__":
    run_program("python -m recipes.building", Building, None)
