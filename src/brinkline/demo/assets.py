"""The demo's nets and digits. assets/CREDITS.md says where they come from."""

from pathlib import Path

from safetensors.torch import load_file
from torch import Tensor, nn

FOLDER = Path(__file__).parent / "assets"
DIGITS = FOLDER / "digits.npz"
EPS = 0.2


def untrained() -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(1, 16, 4, stride=2, padding=1),
        nn.ReLU(),
        nn.Conv2d(16, 32, 4, stride=2, padding=1),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(32 * 7 * 7, 64),
        nn.ReLU(),
        nn.Linear(64, 10),
    )


def undefended() -> nn.Module:
    return _trained("undefended")


def adversarially_trained() -> nn.Module:
    return _trained("adversarially_trained")


def masked() -> nn.Module:
    """The undefended net behind a step that changes little but has no gradient."""
    return nn.Sequential(_FewerGreys(), undefended())


class _FewerGreys(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return (x * 31).round() / 31


def _trained(name: str) -> nn.Module:
    net = untrained()
    net.load_state_dict(load_file(FOLDER / f"{name}.safetensors"))
    return net.eval()
