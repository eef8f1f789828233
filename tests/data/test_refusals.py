"""Data that cannot be used gets one sentence that names the file and the fault."""

import gzip
import io
import struct
import tarfile
import zipfile
import zlib
from contextlib import suppress

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from nearfab.core.errors import BadInput
from nearfab.data import parts
from tests.data.forms import folders, idx, load, npz, pictures, pixel_rows, table

X, Y = pictures()


def refused(pattern, source, **chosen):
    with pytest.raises(BadInput, match=pattern):
        load(source, **chosen)


def test_missing_empty_and_unknown_sources(tmp_path):
    refused("nowhere does not exist", tmp_path / "nowhere")
    refused("did you mean cifar10", "cifar-10")
    refused("holds no dataset", tmp_path)
    refused("not a dataset that nearfab reads", table(tmp_path / "a.xlsx", []))
    refused("no rows", table(tmp_path / "a.csv", []))
    refused("no rows", table(tmp_path / "a.csv", pixel_rows(X, Y, header="label")[:1]))
    refused("Cannot read .*a.npz", table(tmp_path / "a.npz", []))
    refused("Cannot read .*a.zip", table(tmp_path / "a.zip", []))


def test_folders_that_are_not_classes(tmp_path):
    refused("only one class, 'cat'", folders(tmp_path / "a", X, ["cat"] * len(X)))
    refused("a folder for each class", tmp_path / "a" / "cat")
    folders(tmp_path / "b" / "val", X, Y)
    refused("no train images", folders(tmp_path / "b" / "test", X, Y).parent)


@pytest.mark.parametrize("ending", [".png", ".jpg", ".bmp"])
@pytest.mark.parametrize("kept", [0, 0.1, 0.8])
def test_a_corrupt_image_is_named(tmp_path, ending, kept):
    file = folders(tmp_path, *pictures(9, (32, 32, 3)), ending) / "1" / f"4{ending}"
    content = file.read_bytes()
    file.write_bytes(content[: int(kept * len(content))])
    refused(f"Cannot read {file}", tmp_path)


def test_a_corrupt_image_in_an_archive_is_named_by_its_place_there(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr("cat/1.png", "junk")
        archive.writestr("dog/1.png", "junk")
    refused("a.zip/cat/1.png", tmp_path / "a.zip")


def test_photos_in_an_unknown_format_are_not_dropped_in_silence(tmp_path):
    (folders(tmp_path, X, Y) / "1" / "IMG_1.HEIC").write_text("photo")
    refused("IMG_1.HEIC is in a format", tmp_path)


@pytest.mark.parametrize(
    ("arrays", "pattern"),
    [
        ({"x": X}, "Cannot pair"),
        ({"x": X, "y": Y[1:]}, "30 images but 29 labels"),
        ({"x": X[:0], "y": Y[:0]}, "no images"),
        ({"x": 1, "y": 1}, "no images"),
        ({"x": Y, "y": Y}, "is not images"),
        ({"x": X.astype(str), "y": Y}, "is not images"),
        ({"x": X * np.nan, "y": Y}, "NaN"),
        ({"x": X, "y": Y / 2}, "0.5, look like measurements"),
        ({"x": X, "y": np.ones((30, 3))}, "exactly one class"),
        ({"x": X, "y": Y.astype(object)}, "Python objects"),
        ({"x": X[:3], "y": Y[:3]}, "too few"),
        ({"x": np.ones((1001, 4)), "y": np.arange(1001)}, "limit of 1,000"),
        ({"x": X, "y": Y, "class_names": ["a", "b"]}, "only 2 class names"),
        ({"x": X, "y": Y, "x_test": X, "y_test": Y + 1}, "'3' is in x_test .* not the training"),
        ({"x": X, "y": Y, "x_test": X / 127.5 - 1, "y_test": Y}, "other units"),
        (
            {"x": X / 127.5 - 1, "y": Y, "x_test": X * 1.0, "y_test": Y},
            "other units.* from -1 to 1",
        ),
    ],
)
def test_arrays(tmp_path, arrays, pattern):
    refused(pattern, npz(tmp_path, **arrays))


def test_data_that_does_not_suit_the_model(tmp_path):
    source = npz(tmp_path, x=X, y=np.array(list("abc"))[Y])
    refused("10 outputs, but .* 3 classes", source, outputs=10)
    refused("8x8x1 cannot be resized to 1x100x1", source, shape=(1, 100, 1))
    refused("1 channels where 5", source, shape=(8, 8, 5))
    refused("takes 8x8x1", source, shape=(8, 8, 1), size=(4, 4))


@pytest.mark.parametrize(
    ("change", "pattern"),
    [
        (lambda row: row[:-1], "line 6: column 65 is empty"),
        (lambda row: [*row, 1], "line 6: 66 columns"),
        (lambda row: [*row[:9], "n/a", *row[10:]], "line 6: column 10 is 'n/a'"),
        (lambda row: ["", *row[1:]], "line 6: the label is missing"),
        (lambda row: ["NaN", *row[1:]], "line 6: the label is missing"),
        (lambda row: ["#DIV/0!", *row[1:]], "line 6: the label is missing"),
    ],
)
def test_a_bad_row_is_named_by_its_line(tmp_path, change, pattern):
    rows = pixel_rows(X, Y, header="label")
    rows[5] = change(rows[5])
    refused(pattern, table(tmp_path / "a.csv", rows))


def test_an_open_quote_swallows_no_rows(tmp_path):
    rows = pixel_rows(X, Y, last=True, header="label")
    rows[20][-1] = '"1'
    refused("quote left open", table(tmp_path / "a.csv", rows))


cells = st.sampled_from(["", "0", "1", "2", "7", "1,5", "label", "id", "split", "a.png", '"', "é"])


@settings(max_examples=150, suppress_health_check=list(HealthCheck))
@given(st.lists(st.lists(cells, max_size=5), max_size=8), st.sampled_from(",; "))
def test_any_table_loads_or_is_refused(tmp_path, rows, separator):
    with suppress(BadInput):
        assert len(load(table(tmp_path / "a.csv", rows * 3, separator)).classes) > 1


def test_an_unclear_label_column_is_asked_for(tmp_path):
    rows = [[*row[:-1], at % 2] for at, row in enumerate(pixel_rows(X, Y))]
    source = table(tmp_path / "a.csv", rows)
    refused("data.label_column", source)
    refused("no column 'kind'", source, label_column="kind")
    assert len(load(source, label_column=0).classes) == 3
    assert len(load(source, label_column=-1).classes) == 2


def test_a_listed_image_that_is_missing(tmp_path):
    folders(tmp_path, X, Y)
    rows = [[f"{label}/{at}.png", label] for at, label in enumerate([*Y, 0])]
    refused("line 31: there is no image '0/30.png'", table(tmp_path / "a.csv", rows))


def test_idx_headers_are_checked_before_memory_is_spent(tmp_path):
    idx(tmp_path / "labels-idx1-ubyte", Y)
    images = tmp_path / "images-idx3-ubyte"
    images.write_bytes(struct.pack(">HBB3I", 0, 8, 3, 30, 8, 8) + bytes(100))
    refused("1,920 bytes that its header promises", tmp_path)
    images.write_bytes(struct.pack(">HBB3I", 0, 8, 3, 10**6, 10**4, 10**4))
    refused("limit of 8 GiB", tmp_path)


def test_an_enormous_image_is_refused_by_its_header(tmp_path):
    file = folders(tmp_path, X, Y) / "0" / "0.png"
    content = bytearray(file.read_bytes())
    content[16:24] = struct.pack(">II", 12_000, 12_000)
    content[29:33] = struct.pack(">I", zlib.crc32(content[12:29]))
    file.write_bytes(content)
    refused("0.png: 12000x12000 is over", tmp_path)


def write_archive(path, members):
    if path.suffix == ".zip":
        with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
            for name, content in members.items():
                archive.writestr(name, content)
    else:
        with tarfile.open(path, "w:gz") as archive:
            for name, content in members.items():
                member = tarfile.TarInfo(name)
                member.size = len(content)
                archive.addfile(member, io.BytesIO(content))
    return path


@pytest.mark.parametrize("name", ["a.zip", "a.tgz"])
def test_no_path_leaves_an_archive(tmp_path, name):
    outside = tmp_path / "outside.png"
    for path in str(outside), f"../..{outside}", "a/..\\..\\outside.png":
        refused("leads out of the archive", write_archive(tmp_path / name, {path: b"x"}))
    assert not outside.exists()
    rows = f"{folders(tmp_path, X, Y)}/0/0.png,a\n{tmp_path}/1/1.png,b\n".encode()
    refused("leads out of the archive", write_archive(tmp_path / name, {"labels.csv": rows}))


def test_sizes_over_the_limit(tmp_path, monkeypatch):
    refused("smaller data.size", npz(tmp_path, x=X, y=Y), size=(1000, 1000))
    monkeypatch.setattr(parts, "MAX_BYTES", 1000)
    for source in (
        write_archive(tmp_path / "a.zip", {"a/1.png": bytes(2000)}),
        write_archive(tmp_path / "a.tgz", {"a/1.png": bytes(2000)}),
        npz(tmp_path, x=X, y=Y),
        table(tmp_path / "a.csv", pixel_rows(X, Y)),
        folders(tmp_path / "f", X, Y),
    ):
        refused("more than the limit", source)


def test_an_npz_is_refused_by_what_its_header_declares(tmp_path):
    for shape, pattern in ((10**9, 28, 28), r"\(730 GiB\).* limit"), ((10**6, 28, 28), "promises"):
        header = io.BytesIO()
        fields = {"descr": "|u1", "fortran_order": False, "shape": shape}
        np.lib.format.write_array_header_1_0(header, fields)
        with zipfile.ZipFile(source := npz(tmp_path, y=Y), "a") as archive:
            archive.writestr("x.npy", header.getvalue())
        refused(pattern, source)


@pytest.mark.parametrize(
    ("block", "blocks", "pattern"),
    [
        (b"0," * 2**19, 9 * 1024, "a row is longer than the limit"),
        (b"0," * 2**19, 9, "a row is longer than the limit"),
        (b"1,2\n" * 2**18, 9 * 1024, "limit of 2,000,000 rows"),
    ],
    ids=["9 GiB line", "9 MiB line", "9 GiB of rows"],
)
def test_an_enormous_table_is_refused_early(tmp_path, block, blocks, pattern):
    (tmp_path / "a.csv.gz").write_bytes(gzip.compress(block) * blocks)
    refused(pattern, tmp_path / "a.csv.gz")
