"""The paper's tables, as Markdown, with its figures beside ours."""

from collections.abc import Iterator, Sequence

import torch
from cw_trials import Subject, answers
from torch import Tensor, nn

# Name, method, options, then the paper's best / average / worst means on MNIST and on CIFAR-10.
_ATTACKS = [
    ("C&W L0", "cw-l0", {}, "8.5 / 16 / 33", "5.9 / 13 / 24"),
    ("JSMA-Z", "jsma", {"variant": "z", "gamma": 1}, "20 / 56 / 180 (98%)", "20 / 58 / 150"),
    ("JSMA-F", "jsma", {"variant": "f", "gamma": 1}, "17 / 45 / 100", "25 / 110 / 240"),
    ("C&W L2", "cw-l2", {}, "1.36 / 1.76 / 2.60", "0.17 / 0.33 / 0.51"),
    ("C&W Linf", "cw-linf", {}, "0.13 / 0.16 / 0.23", "0.0092 / 0.013 / 0.019"),
    ("BIM, smallest radius", "bim-min", {}, "0.14 / 0.19 / 0.26", "0.0078 / 0.014 / 0.023"),
    ("FGSM, smallest radius", "fgsm-min", {}, "", ""),
]
_DEEPFOOL = ("2.11", "0.85")
_OBJECTIVES = {
    "f1": "4.35",
    "f2": "3.22 (44%)",
    "f3": "3.47 (44%)",
    "f4": "4.03 (55%)",
    "f5": "3.58",
    "f6": "3.47",
    "f7": "3.53",
}
_CONFIDENCES = (0, 5, 10, 15, 20, 40)
Line = Sequence[str]


def distances(subject: Subject, column: int, rows: int, average_rows: int) -> Iterator[Line]:
    """`column` picks the paper's figures: 0 for MNIST, 1 for CIFAR-10."""
    louder = subject.followed_by("times-100", lambda logits: 100 * logits)
    yield "Attack", "Best", "Average", "Worst", "Paper", "Average, logits x100"
    for name, method, options, *paper in _ATTACKS:
        each = subject.every_target(subject.rows(rows), method, **options).distance.view(-1, 9)
        average = (subject.rows(average_rows), method)
        cells = [each.amin(1), subject.attack(*average, targets="average", **options).distance]
        loud = ""
        if method.startswith("cw-"):
            loud = mean(louder.attack(*average, targets="average").distance)
        yield name, *map(mean, [*cells, each.amax(1)]), paper[column], loud
    lbfgs = subject.attack(subject.rows(average_rows), "lbfgs", targets="average").distance
    yield "L-BFGS (L2)", "", mean(lbfgs), "", "", ""
    deepfool = subject.attack(subject.rows(rows), "deepfool").distance
    yield "DeepFool (L2), untargeted", mean(deepfool), "", "", _DEEPFOOL[column], ""


def objectives(subject: Subject, rows: int, steps: int, rate: float) -> Iterator[Line]:
    yield "Objective", "Mean L2", "Mean squared L2", "Paper"
    data = subject.rows(rows)
    for name, paper in _OBJECTIVES.items():
        options = {"schedule": "paper", "steps": steps, "rate": rate, "objective": name}
        distance = subject.attack(data, "cw-l2", targets="average", **options).distance
        yield name, mean(distance), mean(distance.square()), paper
    distance = subject.attack(data, "cw-l2", targets="average").distance
    yield "f6, fast schedule", mean(distance), mean(distance.square()), ""


def transfer(source: Subject, other: nn.Module, rows: int) -> Iterator[Line]:
    yield "Confidence", "Mean L2", "Other network is wrong", "Other network gives the target"
    data = source.rows(rows)
    for confidence in _CONFIDENCES:
        found = source.attack(data, "cw-l2", targets="average", confidence=confidence)
        answer = answers(other, found.adversarial)
        shares = (
            _percent(hit[found.success]) for hit in (answer != data[1], answer == found.targets)
        )
        yield str(confidence), mean(found.distance), *shares


def show(title: str, lines: Iterator[Line]) -> None:
    head = next(lines)
    print(f"\n### {title}\n\n| {' | '.join(head)} |\n{'|---' * len(head)}|")
    for line in lines:
        print(f"| {' | '.join(line)} |", flush=True)


def mean(distance: Tensor) -> str:
    """Over the successes, with their share where it is not all."""
    success = torch.isfinite(distance)
    mean = f"{distance[success].mean():.3g}" if success.any() else "none"
    return mean if success.all() else f"{mean} ({_percent(success)})"


def _percent(mask: Tensor) -> str:
    return f"{100 * mask.double().mean():.3g}%" if len(mask) else ""
