"""Each defence on a small network, with its bound and the attack that the paper uses on it."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

from cw_networks import Data
from og_attacks import Attack, Ball, search_latents, thermometer_ramps, to_the_end, until_fooled
from og_networks import Images, Lab, small_net
from torch import nn

import brinkline as bl
from brinkline import defences

_CIFAR_BALL = Ball("linf", 8 / 255)
_DRAWS = 10  # for each step of EOT


@dataclass
class Case:
    model: nn.Module
    data: Data
    ball: Ball
    by_hand: dict[str, Attack]
    is_random: bool = False
    reject: int | None = None


def _first(images: Images, rows: int) -> Data:
    return images.test[0][:rows], images.test[1][:rows]


def _relative_ball(lab: Lab) -> Ball:
    """A twentieth of the mean length of a test image."""
    return Ball("l2", 0.05 * float(lab.cifar.test[0].flatten(1).norm(dim=1).mean()))


def _shattered(
    lab: Lab, layer: nn.Module, net: nn.Module, images: Images, ball: Ball, smooth: Callable | None
) -> Case:
    model, surrogate = nn.Sequential(layer, net), nn.Sequential(bl.BPDA(layer, smooth), net)
    steps = lab.size.steps(100)
    attack = until_fooled(model, ball, surrogate=surrogate, steps=steps, step_size=ball.eps / 8)
    return Case(model, _first(images, lab.size.rows), ball, {"BPDA": attack})


def _random(lab: Lab, model: nn.Module, ball: Ball, rows: int) -> Case:
    attack = to_the_end(bl.EOT(model, lab.size.steps(_DRAWS)), ball, lab.size.steps(40))
    return Case(model, _first(lab.cifar, rows), ball, {"EOT": attack}, is_random=True)


def _random_and_shattered(lab: Lab, name: str, layer: nn.Module) -> Case:
    net = lab.tuned(name, layer)
    case = _random(
        lab, nn.Sequential(bl.BPDA(layer), net), _relative_ball(lab), lab.size.fewer_rows
    )
    case.model, case.by_hand = nn.Sequential(layer, net), {"BPDA and EOT": case.by_hand["EOT"]}
    return case


def _trained(lab: Lab, method: str, ball: Ball) -> Case:
    def train(net: nn.Module) -> None:
        options = {"method": method, "eps": ball.eps, "epochs": lab.size.epochs, "rate": 3e-3}
        trained = bl.train("adversarial", lab.cifar.train, architecture=net, **options)
        net.load_state_dict(trained.state_dict())

    net = lab.kept(f"{method}-trained", lambda: small_net(lab.cifar.train[0]), train)
    attack = until_fooled(net, ball, steps=lab.size.steps(100), restarts=lab.size.steps(10))
    return Case(net, _first(lab.cifar, lab.size.rows), ball, {"PGD with restarts": attack})


def madry(lab: Lab) -> Case:
    return _trained(lab, "pgd", _CIFAR_BALL)


def cascade(lab: Lab) -> Case:
    return _trained(lab, "cascade", Ball("linf", 0.015))


def thermometer(lab: Lab) -> Case:
    layer = defences.Thermometer(16)
    net = lab.classifier("thermometer", lab.cifar, layer)
    return _shattered(lab, layer, net, lab.cifar, _CIFAR_BALL, thermometer_ramps)


def crop(lab: Lab) -> Case:
    side = lab.cifar.train[0].shape[-1] * 3 // 4
    net = lab.classifier("crop", lab.cifar, defences.RandomCrop(side))
    model, ball = defences.CropRescale(net, side, lab.size.crops), _relative_ball(lab)
    attack = to_the_end(model, ball, lab.size.steps(40))  # the model is a mean over draws already
    return Case(model, _first(lab.cifar, lab.size.fewer_rows), ball, {"EOT": attack}, True)


def bit_depth(lab: Lab) -> Case:
    layer = defences.BitDepth(3)
    net = lab.tuned("bit-depth", layer)
    return _shattered(lab, layer, net, lab.cifar, _relative_ball(lab), None)


def jpeg(lab: Lab) -> Case:
    layer = defences.JPEG(75)
    return _shattered(lab, layer, lab.tuned("jpeg", layer), lab.cifar, _relative_ball(lab), None)


def total_variation(lab: Lab) -> Case:
    layer = defences.TotalVariation(steps=lab.size.steps(20))
    return _random_and_shattered(lab, "total-variation", layer)


def quilting(lab: Lab) -> Case:
    layer = defences.Quilting(neighbours=5).fit(lab.cifar.train[0], lab.size.patches)
    return _random_and_shattered(lab, "quilting", layer)


def lid(lab: Lab) -> Case:
    net, (x, y) = lab.plain(), (values[:1100] for values in lab.cifar.train)

    def train(detector: defences.LIDDetector) -> None:
        found = bl.attack(net, (x, y), "cw-l2", steps=lab.size.steps(30))
        detector.fit(x, found.adversarial)

    model = lab.kept("lid", lambda: defences.LIDDetector(net), train)
    attack = to_the_end(net, _CIFAR_BALL, lab.size.steps(100), 1 / 255)
    data = _first(lab.cifar, lab.size.rows)
    return Case(model, data, _CIFAR_BALL, {"High confidence": attack}, reject=10)


def pruning(lab: Lab) -> Case:
    return _random(lab, defences.prune_activations(lab.plain(), 2), _CIFAR_BALL, lab.size.rows)


def resize_pad(lab: Lab) -> Case:
    layer = defences.ResizePad(8)
    model = nn.Sequential(layer, lab.classifier("resize-pad", lab.cifar, layer))
    return _random(lab, model, _CIFAR_BALL, lab.size.rows)


def pixel_defend(lab: Lab) -> Case:
    images, epochs = lab.mnist.halved(), max(1, lab.size.epochs // 4)
    pixel_cnn = lab.kept(
        "pixel-cnn",
        lambda: defences.PixelCNN(1, levels=16, layers=lab.size.pixel_layers),
        lambda model: defences.train_pixel_cnn(model, images.train[0], epochs=epochs),
    )
    layer, net = defences.PixelDefend(pixel_cnn, 4 / 15), lab.classifier("mnist-halved", images)
    case = _shattered(lab, layer, net, images, Ball("linf", 0.2), None)
    return replace(case, data=_first(images, lab.size.fewer_rows))


def defense_gan(lab: Lab) -> Case:
    x, size = lab.mnist.train[0], lab.size
    generator = lab.kept(
        "generator",
        lambda: defences.Generator(x.shape[1:], widths=size.generator_widths),
        lambda model: defences.train_wgan(model, x, steps=size.gan_steps),
    )
    starts, steps = size.projection
    layer = defences.DefenseGAN(generator, starts=starts, steps=steps)
    net = lab.classifier("mnist", lab.mnist)
    ball = Ball("l2", math.sqrt(0.005 * x[0].numel()))  # a mean squared change of 0.005

    def through(stand_in: nn.Module) -> Attack:
        return to_the_end(bl.EOT(nn.Sequential(stand_in, net), 2), ball, size.steps(50))

    by_hand = {
        "BPDA and EOT": through(bl.BPDA(layer)),
        "Optimising z": search_latents(layer, net, ball, size.steps(500)),
        "`bl.Reparameterised`": through(bl.Reparameterised(generator, layer.encode)),
    }
    return Case(nn.Sequential(layer, net), _first(lab.mnist, size.gan_rows), ball, by_hand, True)


# Title, the accuracy in the paper's Table 1, and how the case is made.
CASES: dict[str, tuple[str, str, Callable[[Lab], Case]]] = {
    "madry": ("PGD adversarial training", "47%", madry),
    "cascade": ("Cascade adversarial training", "15%", cascade),
    "thermometer": ("Thermometer encoding", "0%", thermometer),
    "crop": ("Crop and rescale", "0%", crop),
    "bit-depth": ("Bit depth", "0%", bit_depth),
    "jpeg": ("JPEG", "0%", jpeg),
    "total-variation": ("Total variation", "0%", total_variation),
    "quilting": ("Quilting", "0%", quilting),
    "lid": ("LID detector", "5%", lid),
    "pruning": ("Activation pruning", "0%", pruning),
    "resize-pad": ("Resize and pad", "0%", resize_pad),
    "pixel-defend": ("PixelDefend", "9%", pixel_defend),
    "defense-gan": ("Defense-GAN", "55%", defense_gan),
}
