"""Reading models: the forms of source, external data, and files that are not what they should be."""

import pickle
import random
import subprocess
import sys

import numpy as np
import onnx
import pytest

from models import load, normal, parse
from tensorkiln.core.errors import ModelError, TensorkilnError
from tensorkiln.frontend import hub
from tensorkiln.frontend.source import default_name, import_model

X, W = normal(2, 40), normal(40, 50, seed=1)


def product_model():
    return parse("(float[2,40] x) => (float[2,50] y) { y = MatMul(x, w) }", w=W)


def assert_multiplies(source):
    np.testing.assert_allclose(load(source)({"x": X})["y"], X @ W, 1e-4, 1e-5)


def save_with_data(folder, location="weights.bin"):
    folder.mkdir(parents=True, exist_ok=True)
    onnx.save(product_model(), folder / "model.onnx", save_as_external_data=True, location="weights.bin")
    model = onnx.load(folder / "model.onnx", load_external_data=False)
    model.graph.initializer[0].external_data[0].value = location
    (folder / "model.onnx").write_bytes(model.SerializeToString())
    return folder / "model.onnx"


def test_every_form_of_source(tmp_path):
    model = product_model()
    model.graph.initializer[0].data_location = onnx.TensorProto.DEFAULT
    content, path = model.SerializeToString(), tmp_path / "plain.onnx"
    path.write_bytes(content)
    for source in (model, content, bytearray(content), path, str(path), save_with_data(tmp_path)):
        assert_multiplies(source)
    assert model.SerializeToString() == content


def test_weights_as_lists_and_sparse():
    listed, sparse = product_model(), product_model()
    listed.graph.initializer[0].CopyFrom(onnx.helper.make_tensor("w", onnx.TensorProto.FLOAT, W.shape, W.ravel()))
    del sparse.graph.initializer[:]
    values, indices = onnx.numpy_helper.from_array(W.ravel(), "w"), onnx.numpy_helper.from_array(np.arange(W.size))
    sparse.graph.sparse_initializer.append(onnx.helper.make_sparse_tensor(values, indices, W.shape))
    assert_multiplies(listed)
    assert_multiplies(sparse)


def test_a_hub_model_fetches_its_external_data(tmp_path, monkeypatch):
    save_with_data(tmp_path)
    monkeypatch.setattr(hub, "fetch", lambda spec: tmp_path / spec.removeprefix("hf:org/repo/onnx/"))
    assert_multiplies("hf:org/repo/onnx/model.onnx")


def test_a_folder_of_links_as_in_a_download_cache(tmp_path):
    save_with_data(tmp_path / "blobs")
    (tmp_path / "snapshot").mkdir()
    for name in ("model.onnx", "weights.bin"):
        (tmp_path / "snapshot" / name).symlink_to(tmp_path / "blobs" / name)
    assert_multiplies(tmp_path / "snapshot" / "model.onnx")


def hub_snapshot(cache, shared):
    """A model as huggingface_hub stores it. The blob of a file in `shared` is itself a link, into the common store."""
    repository = cache / "models--org--repo"
    save_with_data(repository / "blobs")
    (snapshot := repository / "snapshots" / "a1" / "onnx").mkdir(parents=True)
    (cache / "blobs").mkdir()
    (cache / "blobs" / ".huggingface-shared-blobs").write_text("1\n")
    for name in ("model.onnx", "weights.bin"):
        (snapshot / name).symlink_to(f"../../../blobs/{name}")
    for name in shared:
        (cache / "blobs" / name[:2]).mkdir()
        (repository / "blobs" / name).rename(cache / "blobs" / name[:2] / name)
        (repository / "blobs" / name).symlink_to(f"../../blobs/{name[:2]}/{name}")
    return snapshot / "model.onnx"


@pytest.mark.parametrize("shared", [["model.onnx", "weights.bin"], ["model.onnx"], ["weights.bin"]], ids="+".join)
def test_the_hubs_cache_with_blobs_in_several_folders(tmp_path, shared):
    assert_multiplies(hub_snapshot(tmp_path, shared))


@pytest.mark.parametrize(
    "target", ["other.bin", "hub/token", "hub/unmarked/we/weights.bin", "second/blobs/we/weights.bin"]
)
def test_a_blob_that_leads_out_of_its_cache(tmp_path, target):
    path = hub_snapshot(tmp_path / "hub", ["model.onnx"])
    hub_snapshot(tmp_path / "second", ["weights.bin"])
    (tmp_path / target).parent.mkdir(parents=True, exist_ok=True)
    blob = (path.parent / "weights.bin").resolve()
    blob.replace(tmp_path / target)
    blob.symlink_to(tmp_path / target)
    with pytest.raises(ModelError, match="outside the model's folder"):
        import_model(path)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "is empty"),
        (product_model().SerializeToString()[:5000], "truncated"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n", "git lfs pull"),
        (b"PK\x03\x04archive/data.pkl", "a zip archive; if it is a PyTorch program"),
        (pickle.dumps({"weight": 1}, 2), "PyTorch checkpoint"),
        (b"<!doctype html>", "web page"),
        (b"just some text", "not an ONNX model"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_that_is_no_model(tmp_path, content, cause):
    (tmp_path / "model.onnx").write_bytes(content)
    with pytest.raises(ModelError, match=cause):
        import_model(tmp_path / "model.onnx")


def test_a_source_that_is_no_file(tmp_path):
    for source, cause in ((tmp_path / "absent", "No such file"), (tmp_path, "directory"), (42, "not int")):
        with pytest.raises(ModelError, match=cause):
            import_model(source)


def test_external_data_that_is_unreachable_short_or_missing(tmp_path):
    path = save_with_data(tmp_path)
    with pytest.raises(ModelError, match="pass the model's path"):
        import_model(path.read_bytes())
    (tmp_path / "weights.bin").write_bytes(b"short")
    with pytest.raises(ModelError, match=r"initializer 'w'.*truncated"):
        import_model(path)
    (tmp_path / "weights.bin").unlink()
    with pytest.raises(ModelError, match=r"weights\.bin, is missing"):
        import_model(path)


@pytest.mark.parametrize("location", ["../other.bin", "{folder}/other.bin", "link.bin"])
def test_external_data_outside_the_folder(tmp_path, location):
    path = save_with_data(tmp_path / "model", location.format(folder=tmp_path))
    (tmp_path / "other.bin").write_bytes(W.tobytes())
    (path.parent / "link.bin").symlink_to(tmp_path / "other.bin")
    with pytest.raises(ModelError, match="outside the model's folder"):
        import_model(path)


def test_damaged_bytes_raise_only_our_errors():
    from frontend.cases import CASES

    rng, refused = random.Random(0), 0
    contents = [build()[0].SerializeToString() for name, build in CASES.items() if "dense" not in name]
    for _ in range(1500):
        content = bytearray(rng.choice(contents))
        content[rng.randrange(len(content))] = rng.choice([0, 1, 2, 3, 7, 127, 255, rng.randrange(256)])
        try:
            import_model(content)
        except TensorkilnError:
            refused += 1
    assert 0 < refused < 1500


def test_a_file_is_read_without_the_onnx_package_which_still_works_afterwards(tmp_path):
    onnx.save(product_model(), tmp_path / "model.onnx")
    script = """
import sys
from tensorkiln.frontend.source import import_model
import_model("model.onnx")
assert not {"onnx", "ml_dtypes"} & set(sys.modules)
import onnx
model = onnx.load("model.onnx")
onnx.checker.check_model(model)
print(*import_model(model).outputs)
"""
    assert subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True) == "y\n"


@pytest.mark.parametrize(
    ("source", "name"),
    [
        ("out/resnet-50.v2.onnx", "resnet_50_v2"),
        ("3d.onnx", "model_3d"),
        ("hf:org/repo/onnx/encoder.onnx", "encoder"),
        ("模型.onnx", "model"),
        (b"bytes", "model"),
    ],
)
def test_default_name(source, name):
    assert default_name(source) == name
