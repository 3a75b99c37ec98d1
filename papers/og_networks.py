"""The small networks behind the defences. Each is trained once and kept in a folder."""

import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.nn.functional as F
from cw_networks import Centre, Data
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from brinkline.defences.fitting import Step, adam, fit


@dataclass(frozen=True)
class Size:
    epochs: int
    rows: int  # where a pass is cheap
    fewer_rows: int  # for crops, total variation, quilting and PixelDefend
    gan_rows: int
    draws: int  # that score a random model
    gan_steps: int
    projection: tuple[int, int]  # Defense-GAN's starts and steps
    crops: int
    patches: int
    generator_widths: tuple[int, ...] = (256, 512)
    pixel_layers: int = 5
    most_steps: int | None = None  # of any attack or solver
    effort: str = "standard"

    def steps(self, wanted: int) -> int:
        return min(wanted, self.most_steps or wanted)


@dataclass(frozen=True)
class Images:
    train: Data
    test: Data

    def halved(self) -> "Images":
        return Images(*((F.avg_pool2d(x, 2), y) for x, y in (self.train, self.test)))


def small_net(x: Tensor) -> nn.Sequential:
    """Two strided convolutions and a dense layer, for images like those in `x`."""
    _, channels, height, width = x.shape
    return nn.Sequential(
        Centre(),
        *(nn.Conv2d(channels, 16, 4, 2, 1), nn.ReLU(), nn.Conv2d(16, 32, 4, 2, 1), nn.ReLU()),
        *(nn.Flatten(), nn.Linear(32 * (height // 4) * (width // 4), 100), nn.ReLU()),
        nn.Linear(100, 10),
    )


def teach(model: nn.Module, data: Data, epochs: int, rate: float = 3e-3) -> None:
    def loss(batch: Sequence[Tensor], step: Step) -> Tensor:
        return F.cross_entropy(model(batch[0]), batch[1])

    fit(model, data, loss, epochs=epochs, optimiser=adam(rate))


@dataclass(frozen=True)
class Lab:
    mnist: Images
    cifar: Images
    size: Size
    folder: Path

    def kept(
        self, name: str, build: Callable[[], nn.Module], train: Callable[[nn.Module], object]
    ) -> nn.Module:
        """The module stored under `name`, which is trained first if its file is missing."""
        torch.manual_seed(0)
        module, weights = build(), self.folder / f"{name}.safetensors"
        if not weights.exists():
            started = time.process_time()
            train(module)
            save_file({key: w.contiguous() for key, w in module.state_dict().items()}, weights)
            print(f"training {name}: {time.process_time() - started:.0f} s", file=sys.stderr)
        module.load_state_dict(load_file(weights))
        return module.eval()

    def classifier(self, name: str, images: Images, layer: nn.Module | None = None) -> nn.Module:
        """A net that is trained behind `layer`, and returned without it."""
        front = layer or nn.Identity()
        return self.kept(
            name,
            lambda: small_net(front(images.train[0][:1])),
            lambda net: teach(nn.Sequential(front, net), images.train, self.size.epochs),
        )

    def plain(self) -> nn.Module:
        return self.classifier("cifar10", self.cifar)

    def tuned(self, name: str, layer: nn.Module) -> nn.Module:
        """The plain net, after one more epoch on a fifth of the images as `layer` leaves them."""
        x, y = self.cifar.train

        def train(net: nn.Module) -> None:
            changed = torch.cat([layer(part) for part in x[::5].split(500)])
            teach(net, (changed, y[::5]), 1, rate=1e-3)

        return self.kept(name, self.plain, train)
