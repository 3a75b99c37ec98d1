"""Image files, NumPy's files and named data sets are read as the arrays that they stand for."""

import pickle
import struct

import numpy as np
import pytest
import torch
from models import linear_model, truly_broken
from PIL import Image

import brinkline as bl
from brinkline.inputs import arrays
from brinkline.inputs.class_names import ClassNames
from brinkline.inputs.data import open_data, read_data
from brinkline.inputs.images import files, rows

PIXELS = np.random.default_rng(0).integers(256, size=(6, 4, 6, 3), dtype=np.uint8)
X = torch.from_numpy(PIXELS).movedim(3, 1) / 255


def named_model(names=None, features=72, classes=3):
    model = linear_model(features, classes)
    if names:
        model.class_names = names
    return model


def write(folder, names, pixels=PIXELS):
    for name, image in zip(names, pixels, strict=False):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(folder / name, "PNG")
    return folder


def opened(data, model=None, limit=None, **options):
    findings = []
    found = open_data(data, model, limit, torch.float32, findings, options)
    return found, " ".join(finding.message for finding in findings)


@pytest.mark.parametrize(
    ("folders", "names", "expected"),
    [
        (["b", "a", "c"], None, [0, 1, 2]),
        (["Tabby_Cat", "dog"], ["ship", "tabby, tabby cat", "dog"], [1, 2]),
        (["2", "0"], None, [0, 2]),
        (["cat", "dog"], {"2": "cat", "0": "dog"}, [2, 0]),
        (["cat", "dog"], {"cat": 2, "dog": 0}, [2, 0]),
        (["n1", "n2", "n3"], ["x", "y", "z"], [0, 1, 2]),
    ],
)
def test_class_folders(tmp_path, folders, names, expected):
    write(tmp_path, [f"{folder}/x.PNG" for folder in sorted(folders)])
    for stray in ("README.md", ".DS_Store", f"{folders[0]}/._x.PNG", f"{folders[0]}/Thumbs.db"):
        (tmp_path / stray).write_text("no image")
    data, told = opened(tmp_path, named_model(names))
    assert data.y.tolist() == expected
    assert torch.equal(data.x[:], X[: len(folders)])
    assert "(1): README.md" in told


def test_a_limit_takes_from_every_class(tmp_path):
    write(tmp_path, [f"{folder}/{number}.png" for folder in "abc" for number in (1, 2)])
    assert opened(tmp_path, limit=3)[0].row_names == ["a/1.png", "b/1.png", "c/1.png"]


@pytest.mark.parametrize(
    "text",
    [
        "file,label\nb.png,2.0E+00\na.png,0\n",
        "\ufeffMy photos;;\n\nnote;Label;File name\nx;2,0;B.PNG\n;;\ny;0;a.png\n",
        "photos\\b.png,ship\nphotos\\a.png,Cat\n",
        ",id,breed\n0,b,ship\n1,a,cat\n",
    ],
)
def test_labels_in_a_csv_file(tmp_path, text):
    (write(tmp_path, ["a.png", "b.png", "c.png"]) / "labels.csv").write_text(text, "utf-8")
    data, told = opened(tmp_path, named_model(["cat", "dog", "ship"]))
    assert data.y.tolist() == [2, 0]
    assert torch.equal(data.x[:], X[[1, 0]])
    assert "does not list 1 of the images" in told


@pytest.mark.parametrize(
    ("images", "text", "names", "cause"),
    [
        (["cat/a.png", "dgo/a.png"], None, ["cat", "dog", "ship"], "no class 'dgo'"),
        (["cat/a.png", "dog/a.png"], None, None, "2 classes and the model 3"),
        (["train/cat/a.png", "test/cat/a.png"], None, None, "splits, not classes"),
        (["a.png"], "file,label\nb.png,1", None, "line 2 .* 'b.png', which is not an image"),
        (["a.png"], "file,label\na.png,1\na.png,2", None, "second, different label"),
        (["a.png"], "file,width,height\na.png,1,2", None, "Head that one 'label'"),
        (["a.png", "b.png", "c.png"], "a.png,0\nb.png,n/a\nc.png,1", None, "b.png is 'n/a'"),
        ([], None, None, "holds no JPEG"),
    ],
)
def test_labels_that_do_not_fit(tmp_path, images, text, names, cause):
    write(tmp_path, images)
    if text:
        (tmp_path / "labels.csv").write_text(text)
    with pytest.raises(bl.InputError, match=cause):
        opened(tmp_path, named_model(names))


@pytest.mark.parametrize("suffix", [".png", ".tiff", ".webp"])
def test_exif_rotation(tmp_path, suffix):
    exif = Image.Exif()
    exif[0x0112] = 6
    path = tmp_path / f"a{suffix}"
    Image.fromarray(np.rot90(PIXELS[0])).save(path, exif=exif, lossless=True)
    assert torch.equal(opened(path)[0].x[:], X[:1])


def test_grey_alpha_palette_and_16_bits(tmp_path):
    colour, grey = Image.fromarray(PIXELS[0]), PIXELS[0, :, :, 0]
    palette = colour.convert("P", palette=Image.Palette.ADAPTIVE)
    palette.save(tmp_path / "a.png", transparency=0)
    Image.fromarray(np.dstack([PIXELS[0], grey])).save(tmp_path / "b.png")
    Image.fromarray(grey).save(tmp_path / "c.bmp")
    Image.fromarray(grey.astype(np.uint16) * 257).save(tmp_path / "d.png")

    data, told = opened(tmp_path, named_model())

    assert torch.equal(data.x[:], torch.stack([X[0], X[0], X[0, [0, 0, 0]], X[0, [0, 0, 0]]]))
    assert "2 read without transparency, 2 converted from grey to RGB" in told
    assert "1 scaled to 8 bits" in told
    assert opened(tmp_path, named_model(features=24))[0].x.shape == (4, 1, 4, 6)


def test_images_of_any_size_are_framed_as_torchvision_does(tmp_path):
    from torchvision import transforms

    noise = np.random.default_rng(0).integers(256, size=(61, 61, 3), dtype=np.uint8)
    photos = [noise[:37], noise[:, :24], noise[:7, :9]]
    write(tmp_path, ["a.png", "b.png", "c.png"], photos)
    steps = [transforms.Resize(15), transforms.CenterCrop(12), transforms.ToTensor()]
    expected = torch.stack([transforms.Compose(steps)(Image.fromarray(p)) for p in photos])

    x = opened(tmp_path, resize=15, crop=12)[0].x

    assert torch.equal(x[:], expected)
    for row in range(3):
        assert torch.equal(x.framing(x.at_own_size(row))[0], expected[row])
        assert (x.framing.smooth(x.at_own_size(row)) - expected[row]).abs().max() < 1.01 / 255
    with pytest.raises(bl.InputError, match=r"a.png is 61x37.*--resize"):
        opened(tmp_path)


@pytest.mark.parametrize("size", [(9000, 9000), (20000, 400), (2000, 2)])
def test_an_image_past_the_limits_is_refused_from_its_header(tmp_path, size):
    (tmp_path / "a.ppm").write_bytes(b"P6 %d %d 255 " % size)
    with pytest.raises(bl.InputError, match=r"a.ppm.*past the limits"):
        opened(tmp_path)


def test_a_damaged_image_is_named(tmp_path):
    (write(tmp_path, ["a.png"]) / "b.jpg").write_text("%!PS-Adobe-3.0 EPSF-3.0")
    with pytest.raises(bl.InputError, match=r"b.jpg cannot be read"):
        opened(tmp_path)


def test_a_folder_is_read_only_as_rows_are_asked_for(tmp_path, monkeypatch):
    read = []
    monkeypatch.setattr(rows, "read_image", lambda *a: read.append(a) or files.read_image(*a))
    x = opened(write(tmp_path / "a", [f"{n}.png" for n in range(6)]), named_model())[0].x
    fingerprint = x.fingerprint
    assert torch.equal(x[torch.tensor([4, 1])], X[[4, 1]])
    assert len(read) == 2
    assert opened((tmp_path / "a").rename(tmp_path / "b"))[0].x.fingerprint == fingerprint
    assert opened(write(tmp_path / "b", ["3.png"]))[0].x.fingerprint != fingerprint


def test_images_without_labels_get_the_models_answers(tmp_path):
    model = named_model()
    y = model(X).argmax(1)
    result = bl.evaluate(model, write(tmp_path, [f"{n}.png" for n in range(6)]), eps=0.03)
    assert torch.equal(result.labels, y)
    assert torch.equal(result.broken, truly_broken(model, X, y, "linf", 0.03))
    assert "no-labels" in {finding.kind for finding in result.findings}


def test_class_names():
    names = ClassNames(["crane", "Crane, bird", "hummingbird", "tabby, tabby cat", "tiger cat"])
    assert [names.index(name) for name in ("crane", "bird", "Tabby\xa0Cat")] == [0, 1, 3]
    for name, hint in [("humingbird", "'hummingbird'"), ("cat", "'tabby cat' or 'tiger cat'")]:
        with pytest.raises(bl.InputError, match=f"Did you mean {hint}"):
            names.index(name)
    with pytest.raises(bl.InputError, match="several classes"):
        ClassNames(["crane", "crane"]).index("crane")


@pytest.mark.parametrize("order", "CF")
def test_npy_files(tmp_path, order):
    np.save(tmp_path / "X_test.npy", np.asarray(X, order=order))
    assert opened(tmp_path / "X_test.npy")[0].y is None
    np.save(tmp_path / "y_test.npy", np.arange(6))
    (tmp_path / "names.csv").write_text("label\n" + "dog\ncat\n" * 3)

    data, _ = opened(tmp_path / "X_test.npy", limit=4)
    named, _ = opened(
        tmp_path / "X_test.npy", named_model(["cat", "dog"]), labels=tmp_path / "names.csv"
    )

    assert torch.equal(data.x, X[:4])
    assert data.y.tolist() == [0, 1, 2, 3]
    assert named.y.tolist() == [1, 0] * 3


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("2.0\n0.0\n1.0\n", [2, 0, 1]),
        ("digit\n2\n0\n1\n", [2, 0, 1]),
        ("My labels\n\nLabel\n2\n0\n1\n", [2, 0, 1]),
        (",label\n0,2\n1,0\n2,1\n", [2, 0, 1]),
        ("y\nn\ny\n", [1, 0, 1]),
        ("label\n2\nn/a\n1\n", "line 3 is 'n/a'"),
        ("label\ncat\n\ndog\n", "lengths differ"),
        ("2\n0\n1\n1\n", "lengths differ"),
        ("a,b\n0,2\n1,0\n2,1\n", "headed 'label'"),
    ],
)
def test_labels_for_an_npy_file(tmp_path, text, expected):
    np.save(tmp_path / "x.npy", X[:3])
    (tmp_path / "y.csv").write_text(text)
    if isinstance(expected, list):
        assert opened(tmp_path / "x.npy", labels=tmp_path / "y.csv")[0].y.tolist() == expected
        return
    with pytest.raises(bl.InputError, match=expected):
        opened(tmp_path / "x.npy", labels=tmp_path / "y.csv")


def test_an_npy_file_with_a_damaged_header(tmp_path):
    np.save(path := tmp_path / "x.npy", X)
    path.write_bytes(path.read_bytes().replace(b"}", b"(", 1))
    with pytest.raises(bl.InputError, match="cannot be read"):
        opened(path)


def test_arrays_that_are_too_large_or_hold_objects(tmp_path, monkeypatch):
    np.savez(tmp_path / "a.npz", x=X, y=np.arange(6))
    np.savez(tmp_path / "b.npz", x=np.array([{}]), y=[0])
    monkeypatch.setattr(arrays, "MOST_VALUES", 200)
    assert len(opened(tmp_path / "a.npz", limit=2)[0].x) == 2
    for name, cause in [("a.npz", "past the limit.*--limit"), ("b.npz", "Python objects")]:
        with pytest.raises(bl.InputError, match=cause):
            opened(tmp_path / name)


def test_data_sets_by_name(tmp_path, monkeypatch):
    from torchvision.datasets import cifar, mnist

    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    monkeypatch.setattr(cifar, "check_integrity", lambda *_: True)
    for module in (cifar, mnist):
        monkeypatch.setattr(module, "download_and_extract_archive", pytest.fail)
    noise = np.random.default_rng(0).integers(256, size=(2, 3072), dtype=np.uint8)
    held = {
        "cifar-10-batches-py/test_batch": pickle.dumps({"data": noise, "labels": [1, 0]}),
        "cifar-10-batches-py/batches.meta": pickle.dumps({"label_names": ["airplane", "car"]}),
    }
    for split, labels in [("train", b"\5\0"), ("t10k", b"\7\2")]:
        digits = struct.pack(">4i", 2051, 2, 28, 28) + noise[:, :784].tobytes()
        held[f"MNIST/raw/{split}-images-idx3-ubyte"] = digits
        held[f"MNIST/raw/{split}-labels-idx1-ubyte"] = struct.pack(">2i", 2049, 2) + labels
    for name, content in held.items():
        (tmp_path / "datasets" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "datasets" / name).write_bytes(content)

    data, (x, y) = opened("CIFAR-10")[0], read_data("mnist", None, torch.float32, [])

    assert torch.equal(data.x, torch.from_numpy(noise).view(2, 3, 32, 32) / 255)
    assert (data.y.tolist(), data.class_names) == ([1, 0], ["airplane", "car"])
    assert torch.equal(x, torch.from_numpy(noise[:, :784]).view(2, 1, 28, 28) / 255)
    assert (y.tolist(), opened("mnist:train")[0].y.tolist()) == ([7, 2], [5, 0])
