"""Hub models bring their preprocessing, and a saved photo fools the model when it is read back."""

import io
import json

import numpy as np
import pytest
import safetensors.torch
import torch
from models import Wrapped, linear_model, true_distance, truly_broken
from PIL import Image

import brinkline as bl
from brinkline.core.norms import LINF
from brinkline.core.threat import Threat
from brinkline.evaluation import photos as photo_attack
from brinkline.inputs.data import open_data
from brinkline.inputs.images.files import to_levels
from brinkline.inputs.pixels import in_8_bits

NAMES = ["cat", "dog", "hummingbird", "=1+1"]
FRAMED = {"resize": 10, "crop": 8}
MODEL = linear_model(3 * 8 * 8, 4)
MODEL.class_names = NAMES


@pytest.fixture
def photos(tmp_path):
    noise = np.random.default_rng(1).integers(118, 138, size=(2, 9, 9, 3), dtype=np.uint8)
    (tmp_path / "photos").mkdir()
    for name, image, size in zip(["a.JPG", "b.png"], noise, [(31, 20), (17, 26)], strict=True):
        Image.fromarray(image).resize(size).save(tmp_path / "photos" / name)
    return tmp_path / "photos"


def answers(folder):
    return MODEL(open_data(folder, None, None, torch.float32, [], FRAMED).x[:]).argmax(1)


def change(before, after):
    return to_levels(Image.open(after)).int() - to_levels(Image.open(before)).int()


def test_the_classic_demonstration(photos, tmp_path):
    found = bl.attack(MODEL, photos, targets="Hummingbird", out=tmp_path / "out", **FRAMED)

    saved = tmp_path / "out" / "images"
    assert answers(saved).tolist() == [2, 2] != answers(photos).tolist()
    assert change(photos / "a.JPG", saved / "a.png").abs().max() == 4
    assert found.images["b.png"] == (saved / "b.png").read_bytes()
    assert torch.equal(MODEL(found.adversarial).argmax(1), found.answer)
    with pytest.raises(bl.InputError, match="Did you mean 'hummingbird'"):
        bl.attack(MODEL, photos / "a.JPG", targets="humingbird", **FRAMED)


@pytest.mark.parametrize(
    ("method", "options"),
    [("fmn", {}), ("pgd", {"eps": 2.5 / 255}), ("deepfool", {"norm": "linf"})],
)
def test_a_small_change_survives_saving(photos, tmp_path, method, options):
    found = bl.attack(MODEL, photos, method, out=tmp_path / "out", **options, **FRAMED)
    assert (answers(tmp_path / "out" / "images") != answers(photos)).all()
    if method == "deepfool":
        assert found.distance.min() < 0.5 / 255
    if method == "pgd":
        assert change(photos / "b.png", io.BytesIO(found.images["b.png"])).abs().max() <= 2


@pytest.mark.parametrize("sees_blocks", [True, False])
def test_a_large_photo_is_searched_in_blocks_and_judged_at_its_own_size(
    photos, tmp_path, monkeypatch, sees_blocks
):
    Image.open(photos / "b.png").resize((83, 101)).save(tmp_path / "large.png")
    through = photo_attack._through

    def blind_to_blocks(shown, problem):
        if problem.x.shape[3] == 83:
            return through(shown, problem)
        return through(lambda points: shown(problem.x + 0 * points), problem)

    if not sees_blocks:
        monkeypatch.setattr(photo_attack, "_through", blind_to_blocks)

    bl.attack(MODEL, tmp_path / "large.png", targets=2, out=tmp_path / "out", **FRAMED)

    moved = change(tmp_path / "large.png", tmp_path / "out" / "images" / "large.png")
    assert answers(tmp_path / "out" / "images").tolist() == [2]
    assert moved.abs().max() == 4
    assert torch.equal(moved[:, ::4, :80:4], moved[:, ::4, 3::4]) == sees_blocks


def test_no_file_is_kept_where_no_image_fools(photos):
    found = bl.attack(MODEL, photos, "pgd", eps=0.9 / 255, **FRAMED)
    assert found.success.any()
    assert not found.images
    assert "no 8-bit image" in found.findings[-1].message


def test_8_bit_pixels_give_the_closed_form():
    model = linear_model()
    x = torch.randint(256, (40, 24), generator=torch.Generator().manual_seed(0)) / 255
    y = model(x).argmax(1)
    truth = truly_broken(model, x, y, "linf", 8 / 255)
    assert not torch.equal(truth, truly_broken(model, x, y, "linf", 8.9 / 255))

    result = bl.evaluate(model, (x, y), eps=8.9 / 255, pixels="8bit")
    smallest = bl.distance(model, (x, y), norm="linf", pixels="8bit")

    assert torch.equal(result.broken, truth)
    assert torch.equal(result.adversarial, (result.adversarial * 255).round() / 255)
    levels = (true_distance(model, x, y, "linf") * 255).ceil()
    assert torch.equal((smallest.distance * 255).round().double(), levels)
    with pytest.raises(bl.InputError, match="row 0 of x is not an 8-bit image"):
        bl.evaluate(model, (x * 0.9, y), eps=0.1, pixels="8bit")
    found = bl.attack(model, (x[:4] * 0.9, y[:4]), "deepfool", pixels="8bit")
    assert torch.equal(found.adversarial, (found.adversarial * 255).round() / 255)


@pytest.mark.parametrize("levels", [0, 0.99, 1, 4, 7.5, 255])
def test_the_ball_of_8_bit_images_in_whole_numbers(levels):
    ends = torch.tensor(0.0), torch.tensor(1.0)
    threat = in_8_bits(Threat(LINF, torch.tensor(levels / 255, dtype=torch.float64), *ends))
    start, end = torch.cartesian_prod(torch.arange(256), torch.arange(256))[:, :, None].unbind(1)
    nearest = end.clamp(start - int(levels), start + int(levels))
    assert torch.equal(threat.admit(start / 255, (end + 0.3) / 255), nearest / 255)
    assert torch.equal(threat.allows(start / 255, end / 255), (nearest == end)[:, 0])


@pytest.mark.parametrize(("low", "width"), [(-0.5, 1), (-1, 2), (0, 255)])
def test_8_bit_pixels_between_other_bounds(low, width):
    plain = linear_model()
    x = torch.randint(256, (10, 24), generator=torch.Generator().manual_seed(0)) / 255
    y, model = plain(x).argmax(1), Wrapped(plain, before=lambda x: (x - low) / width)
    data, options = (x * width + low, y), {"bounds": (low, low + width), "pixels": "8bit"}

    within = bl.attack(model, data, "confident", eps=width * 8 / 255, steps=10, **options)
    nearest = bl.attack(model, data, "cw-l2", **options)

    assert torch.equal(within.success, truly_broken(plain, x, y, "linf", 8 / 255))
    assert nearest.success.all()
    levels = (torch.cat([within.adversarial, nearest.adversarial]) - low) / width * 255
    assert torch.allclose(levels, levels.round(), atol=1e-3)


def check_hub_model(name, ordinary, photos):
    model = bl.load_model(name)
    x = open_data(photos, model, None, torch.float32, [], {}).x[:]
    expected = torch.cat([ordinary(Image.open(path)) for path in sorted(photos.iterdir())])
    assert list(model.class_names) == NAMES
    assert torch.allclose(model(x), expected, atol=1e-5)
    own_size = to_levels(Image.open(photos / "b.png"))[None] / 255
    assert (model.framing.smooth(own_size) - x[1]).abs().max() < 1.5 / 255


def test_a_timm_model(photos, tmp_path):
    import timm

    network = timm.create_model("test_resnet", num_classes=4).eval()
    settings = {"input_size": [3, 32, 32], "crop_pct": 0.9, "mean": [0.3, 0.5, 0.6]}
    settings |= {"std": [0.2, 0.3, 0.1], "interpolation": "bicubic"}
    config = {"architecture": "test_resnet", "num_classes": 4, "label_names": NAMES}
    (tmp_path / "config.json").write_text(json.dumps(config | {"pretrained_cfg": settings}))
    safetensors.torch.save_file(network.state_dict(), tmp_path / "model.safetensors")
    transform = timm.data.create_transform(**settings)

    check_hub_model(f"timm:local-dir:{tmp_path}", lambda p: network(transform(p)[None]), photos)

    tuned = bl.load_model("timm:test_resnet", weights=tmp_path / "model.safetensors")
    assert torch.equal(tuned.network.fc.weight, network.fc.weight)
    with pytest.raises(bl.InputError, match=r"takes images in 0\.\.1"):
        bl.attack(tuned, (torch.zeros(1, 3, 160, 160), [0]), "fgsm", eps=0.1, mean=0.5, std=0.2)

    described = {"label_names": {"0": "n0", "3": "n3"}, "label_descriptions": {"n3": "wren"}}
    config |= described | {"pretrained_cfg": settings | {"crop_mode": "border"}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    bordered = bl.load_model(f"timm:local-dir:{tmp_path}")
    assert bordered.class_names == ["n0", "1", "2", "wren"]
    for data in (photos, (torch.zeros(1, 3, 20, 40), [0])):
        with pytest.raises(bl.InputError, match="not a resize and a centre crop"):
            bl.attack(bordered, data, "fgsm", eps=0.1)
    with pytest.raises(bl.InputError, match="did you mean resnet18"):
        bl.load_model("timm:resnt18")


def test_a_hugging_face_model(photos, tmp_path):
    import transformers

    sizes = {"embedding_size": 4, "hidden_sizes": [8], "depths": [1]}
    config = transformers.ResNetConfig(**sizes, id2label=dict(enumerate(NAMES)))
    network = transformers.ResNetForImageClassification(config).eval()
    processor = transformers.ConvNextImageProcessor(size={"shortest_edge": 16}, crop_pct=0.875)
    for folder, model in [("whole", network), ("headless", network.resnet)]:
        model.save_pretrained(tmp_path / folder)
        processor.save_pretrained(tmp_path / folder)

    def ordinary(photo):
        return network(**processor(photo, return_tensors="pt")).logits

    check_hub_model(f"hf:{tmp_path / 'whole'}", ordinary, photos)
    with pytest.raises(bl.InputError, match="not a trained image classifier"):
        bl.load_model(f"hf:{tmp_path / 'headless'}")


def test_a_hugging_face_model_in_half_precision_with_other_weights(tmp_path):
    import transformers

    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.ViTConfig(**sizes, intermediate_size=8, image_size=16, patch_size=8)
    networks = [transformers.ViTForImageClassification(config).bfloat16().eval() for _ in "ab"]
    for folder, network in zip("ab", networks, strict=True):
        network.save_pretrained(tmp_path / folder)
    transformers.ViTImageProcessor(size=16).save_pretrained(tmp_path / "a")
    x = torch.rand(2, 3, 16, 16).bfloat16()

    tuned = bl.load_model(f"hf:{tmp_path / 'a'}", weights=tmp_path / "b" / "model.safetensors")

    assert torch.allclose(tuned(x), networks[1](x * 2 - 1).logits, atol=0.01)
    torch.save({"classifier.bias": torch.zeros(2)}, tmp_path / "part.pt")
    with pytest.raises(bl.InputError, match="do not fit"):
        bl.load_model(f"hf:{tmp_path / 'a'}", weights=tmp_path / "part.pt")
