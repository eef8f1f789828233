"""The same images, stored in any form, load to the same arrays and labels."""

import shutil

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageOps

from nearfab.data import save_arrays
from nearfab.data.jpeg import decode_plain
from tests.data.forms import (
    as_image,
    contents,
    expected,
    folders,
    idx,
    load,
    npz,
    pictures,
    pixel_rows,
    table,
)


def packed(kind):
    def write(root, x, y):
        folders(root / "tree" / "my photos", x, y)
        return shutil.make_archive(str(root / "photos"), kind, root / "tree")

    return write


def with_strays(root, x, y):
    folders(root, x, y, ".PNG")
    for name in ".DS_Store", "0/Thumbs.db", "0/._0.PNG", "__MACOSX/0/1.png", "notes/a.txt":
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text("junk")
    folders(root / "run", x, y)
    (root / "run" / ".nearfab").mkdir()
    (root / "0" / "loop").symlink_to(root)
    return table(root / "notes.csv", [["a", "b"], [1, 2]]).parent


def turned(ending):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    return lambda root, x, y: folders(root, np.rot90(x, axes=(1, 2)), y, ending, exif=exif)


def paletted(pixels):
    colours, indices = np.unique(pixels.reshape(-1, pixels.shape[2]), axis=0, return_inverse=True)
    image = Image.fromarray(indices.reshape(pixels.shape[:2]).astype(np.uint8))
    image.putpalette(np.broadcast_to(colours, (len(colours), 3)).tobytes())
    return image


def listed(row, header=None, whole_folder=False, **options):
    def write(root, x, y):
        folders(root, x, ["images"] * len(x))
        rows = [row(at, label) for at, label in enumerate(y)]
        path = table(root / "labels.csv", [header, *rows] if header else rows, **options)
        return root if whole_folder else path

    return write


def csv(name="pixels.csv", last=False, header=None, **options):
    return lambda root, x, y: table(root / name, pixel_rows(x, y, last, header), **options)


def from_pandas(root, x, y):
    rows = [[at, *row] for at, row in enumerate(pixel_rows(x, y, last=True))]
    return table(root / "frame.csv", [["", *range(x[0].size), "target"], *rows])


def decimal_commas(root, x, y):
    rows = [[str(cell).replace(".", ",") for cell in row] for row in pixel_rows(x / 255, y * 1.0)]
    return table(root / "pixels.csv", [["class", *range(x[0].size)], *rows], ";")


def sorted_columns(root, x, y):
    columns = sorted(zip(*pixel_rows(x, y, header="label"), strict=True))
    return table(root / "pixels.csv", zip(*columns, strict=True))


def exponents(root, x, y):
    rows = pixel_rows(x, [f"{label:.1E}" for label in y], header="label")
    return table(root / "pixels.csv", rows)


def idx_folder(ending):
    def write(root, x, y):
        idx(root / f"train-images-idx3-ubyte{ending}", x.squeeze())
        idx(root / f"train-labels-idx1-ubyte{ending}", y)
        return root

    return write


def npy_folder(root, x, y):
    np.save(root / "X.npy", x)
    np.save(root / "y.npy", y)
    return root


FORMS = {
    **{
        ending: lambda root, x, y, ending=ending: folders(root, x, y, ending, lossless=True)
        for ending in (".png", ".bmp", ".ppm", ".tif", ".webp")
    },
    "strays": with_strays,
    "alpha": lambda r, x, y: folders(r, x, y, convert=lambda p: as_image(p).convert("RGBA")),
    "palette": lambda r, x, y: folders(r, x, y, convert=paletted),
    "turned png": turned(".png"),
    "turned tiff": turned(".tiff"),
    "zip": packed("zip"),
    "tar": packed("tar"),
    "tar.gz": packed("gztar"),
    "listing": listed(lambda at, y: [f"images/{at}.png", y]),
    "listing from Windows": listed(
        lambda at, y: [y, f"images\\{at}.png", ""],
        ["Label", "File", "Note"],
        before="\ufeffMy photos;;\r\n\r\n",
        separator=";",
        end="\r\n",
    ),
    "listing of ids": listed(lambda at, y: [y, at], ["breed", "id"], whole_folder=True),
    "listing, one-hot": listed(lambda at, y: [f"{at}.png", *np.eye(3)[y]], ["file", 0, 1, 2]),
    "csv": csv(header="label"),
    "csv, no header": csv(),
    "csv, label last": csv(last=True),
    "csv, odd name": csv(last=True, header="digit"),
    "csv, gzipped": csv("pixels.csv.gz"),
    "csv, tabs": csv("pixels.tsv", separator="\t"),
    "csv, spaces": csv("pixels.txt", separator="  "),
    "csv, untidy": csv(
        header="Label", separator=";", before="\ufeffTitle, 2024\n", end=";\r\n;;\n"
    ),
    "csv, sorted columns": sorted_columns,
    "csv, exponents": exponents,
    "csv, pandas": from_pandas,
    "csv, decimal commas": decimal_commas,
    "idx": idx_folder(""),
    "idx, gzipped": idx_folder(".gz"),
    "npy": npy_folder,
    "npz, other names": lambda r, x, y: npz(r, trainImages=x.squeeze(), train_labels=y[:, None]),
    "npz, unnamed": lambda r, x, y: npz(r, arr_0=x, arr_1=y),
    "floats to 1": lambda r, x, y: npz(r, x=(x / 255).astype(np.float32), y=y),
    "floats to 255": lambda r, x, y: npz(r, x=x * 1.0, y=y * 1.0),
    "floats about 0": lambda r, x, y: npz(r, x=x / 127.5 - 1, y=y),
    "16-bit arrays": lambda r, x, y: npz(r, x=x * np.uint16(257), y=y),
    "channels first": lambda r, x, y: npz(r, x=x.transpose(0, 3, 1, 2), y=y),
    "flat": lambda r, x, y: npz(r, data=x.reshape(len(x), -1), target=y),
    "flat planes": lambda r, x, y: npz(r, x=x.transpose(0, 3, 1, 2).reshape(len(x), -1), y=y),
    "one-hot": lambda r, x, y: npz(r, x=x, y=np.eye(3)[y]),
    "byte labels": lambda r, x, y: npz(r, x=x, y=y.astype(bytes)),
    "python": lambda r, x, y: save_arrays(r / "a.npz", x_train=list(x), y_train=y.astype(object)),
}


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_dataset(tmp_path, form, channels):
    x, y = pictures(shape=(12, 12, channels))
    (tmp_path / "form").mkdir()
    loaded = load(FORMS[form](tmp_path / "form", x, y))
    assert loaded.shape == x.shape[1:]
    assert contents(loaded) == expected(x, y)
    assert loaded.digest == load(npz(tmp_path, x_train=x, y_train=y)).digest
    assert not loaded.warnings


@pytest.mark.parametrize("ending", [".png", ".tif", ".pgm"])
@pytest.mark.parametrize("white", [65535, 4095])
def test_deep_files_keep_their_top_eight_bits(tmp_path, ending, white):
    x, y = pictures(shape=(6, 10, 1))
    deep = (x / 255 * white).round().astype(np.uint16)
    assert contents(load(folders(tmp_path, deep, y, ending))) == expected(x, y)


def test_jpegs_of_every_kind_equal_what_pillow_reads_from_them(tmp_path):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 3
    kinds = [{"subsampling": 0}, {"subsampling": 1}, {}, {"optimize": True}, {"quality": 100}]
    kinds += [{"progressive": True}, {"keep_rgb": True}, {"exif": exif}, {"comment": b"\xff\xc0"}]
    rng, x, y = np.random.default_rng(0), [], []
    for mode in "RGB", "L", "CMYK":
        (tmp_path / mode).mkdir()
        for at, options in enumerate(kinds):
            file = tmp_path / mode / f"{at}.JPG"
            as_image(rng.integers(0, 256, (17, 23, 3), np.uint8)).convert(mode).save(
                file, **options
            )
            x.append(np.asarray(ImageOps.exif_transpose(Image.open(file)).convert("RGB")))
            y.append(mode)
    (tmp_path / "RGB").rename(tmp_path / "A")  # the first file decides on the fast path
    assert contents(load(tmp_path)) == expected(x, [name.replace("RGB", "A") for name in y])
    assert decode_plain(str(tmp_path / "A" / "0.JPG"), 17, 23) is not None


def test_a_table_outranks_folders_only_if_it_labels_their_images(tmp_path):
    x, y = pictures()
    folders(tmp_path, x, [f"batch {at % 2}" for at in range(30)])
    rows = [[f"batch {at % 2}/{at}.png", label] for at, label in enumerate(y)]
    table(tmp_path / "train.csv", rows[:21])
    table(tmp_path / "test.csv", rows[21:])
    assert contents(load(tmp_path), "test") == expected(x[21:], y[21:])
    assert "not from the folders' names" in load(tmp_path).warnings[0]
    (tmp_path / "batch 0" / "0.png").unlink()
    loaded = load(tmp_path)
    assert loaded.classes == ("batch 0", "batch 1")
    assert "train.csv, line 1: there is no image" in loaded.warnings[0]


def test_grey_files_among_colour_ones_become_colour(tmp_path):
    x, y = pictures(200, (8, 8, 3), classes=2)
    x[y == 0] = x[y == 0, :, :, :1]
    folders(tmp_path, x, y, convert=lambda p: as_image(p if np.ptp(p, 2).any() else p[..., :1]))
    assert contents(load(tmp_path)) == expected(x, y)


@pytest.mark.parametrize("fit", ["stretch", "crop", "pad"])
def test_large_photos_shrink_and_predict_repeats_it(tmp_path, fit):
    folders(tmp_path, *pictures(12, (300, 400, 3)), ".jpg")
    folders(tmp_path, *pictures(6, (250, 130, 1), seed=1), ".png")
    loaded = load(tmp_path, fit=fit)
    assert loaded.shape in [(28, 36, 3), (40, 56, 3), (56, 72, 3)]
    files = list(tmp_path.glob("*/*"))
    again = [loaded.preparation.file(file) for file in files]
    assert contents(loaded) == expected(again, [file.parent.name for file in files])
    for name, image in zip(loaded.test_names, loaded.test.images, strict=True):
        assert (loaded.preparation.file(tmp_path / name) == image).all()


def test_large_arrays_shrink_as_their_files_do(tmp_path):
    x, y = pictures(12, (80, 70, 3))
    assert load(folders(tmp_path / "f", x, y)).digest == load(npz(tmp_path, x=x, y=y)).digest


def split_folders(root, parts):
    for name, part in zip(("Training", "val", "seg_test"), parts, strict=True):
        folders(root / name, *part)
    return {"source": root}


def split_tables(root, parts):
    for name, part in zip(("a_train", "a_valid", "a_test"), parts, strict=True):
        table(root / f"{name}.csv", pixel_rows(*part, header="label"))
    return {"source": table(root / "sample_submission.csv", [["id", "label"], [1, 2]]).parent}


def split_column(root, parts):
    rows = [["Usage", "label", *range(64)]]
    for name, part in zip(("train", "dev", "test"), parts, strict=True):
        rows += [[name, *row] for row in pixel_rows(*part)]
    return {"source": table(root / "all.csv", rows)}


def split_keys(root, parts):
    keys = ("x_train", "y_train", "x_val", "y_val", "X_test", "Y_test")
    return {"source": npz(root, **dict(zip(keys, sum(parts, ()), strict=True)))}


def split_sources(root, parts):
    (x, y), validation, test = parts
    return {
        "source": npz(root, x_train=x, y_train=y, x_test=x, y_test=y),
        "validation": folders(root / "mine", *validation),
        "test": table(root / "t.csv", pixel_rows(*test, header="label")),
    }


@pytest.mark.parametrize(
    "write", [split_folders, split_tables, split_column, split_keys, split_sources]
)
def test_splits_that_come_with_the_data_are_kept(tmp_path, write):
    parts = [pictures(count, seed=count) for count in (18, 6, 9)]
    loaded = load(**write(tmp_path, parts))
    for role, part in zip(("train", "validation", "test"), parts, strict=True):
        assert contents(loaded, role) == expected(*part)


def test_columns_beside_the_pixels_are_left_out_with_a_warning(tmp_path):
    x, y = pictures()
    header, *rows = pixel_rows(x, y, header="label")
    rows = [[*row, f"{at}.png", at % 4] for at, row in enumerate(rows)]
    loaded = load(table(tmp_path / "a.csv", [[*header, "source", "writer"], *rows]))
    assert contents(loaded) == expected(x, y)
    assert [warning[:9] for warning in sorted(loaded.warnings)] == ["Column 66", "Column 67"]


def test_stray_spaces_make_no_class_and_control_codes_stay_text(tmp_path):
    x, y = pictures()
    names = np.array(["big cat", " big\N{NO-BREAK SPACE}cat ", "\x1b[31mred"])[y]
    loaded = load(table(tmp_path / "a.csv", pixel_rows(x, names)))
    assert loaded.classes == ("\\x1b[31mred", "big cat")


def test_train_can_be_a_class(tmp_path):
    x, y = pictures()
    loaded = load(folders(tmp_path, x, np.array(["bus", "test tube", "train"])[y]))
    assert loaded.classes == ("bus", "test tube", "train")


def test_a_test_set_with_no_labels_is_left_out_with_a_warning(tmp_path):
    x, y = pictures()
    table(tmp_path / "train.csv", pixel_rows(x, y, header="label"))
    table(tmp_path / "test.csv", [row[1:] for row in pixel_rows(x, y, header="label")])
    loaded = load(tmp_path)
    assert contents(loaded) == expected(x, y)
    assert "test.csv has pixels but no label column" in loaded.warnings[0]


@pytest.mark.parametrize("zipped", [False, True])
def test_class_names_keep_their_accents_and_spaces(tmp_path, zipped):
    x, y = pictures()
    source = folders(tmp_path / "a", x, np.array(["cafe\u0301 noir", '<b>&"é', "猫"])[y])
    if zipped:
        source = shutil.make_archive(str(source), "zip", source)
    assert load(source).classes == ('<b>&"é', "café noir", "猫")


def test_labels_with_gaps_are_numbered_in_order(tmp_path):
    x, y = pictures()
    y = np.array([10, 2, 0])[y]
    source = npz(tmp_path, x=x, y=y)
    assert load(source).classes == ("0", "2", "10")
    assert contents(load(source)) == expected(x, y)
    for_a_model = load(source, outputs=11)
    assert set(for_a_model.train.labels) == {0, 2, 10}
    assert contents(for_a_model) == expected(x, y)


def test_class_names_can_be_given_for_numbers_or_to_set_the_order(tmp_path):
    x, y = pictures()
    names = ("zebra", "ant", "moth")
    for loaded in (
        load(npz(tmp_path, x=x, y=y), classes=names),
        load(npz(tmp_path, x=x, y=y, class_names=names)),
        load(npz(tmp_path, x=x, y=np.array(names)[y]), classes=names),
    ):
        assert loaded.classes == names
        assert contents(loaded) == expected(x, np.array(names)[y])


@pytest.mark.parametrize("layout", [(0, 1, 2), (0, 2, 1)])
def test_each_channel_of_a_signal_is_scaled_on_its_own(tmp_path, layout):
    signals = np.random.default_rng(0).uniform(-1, 1, (30, 50, 3)) * (1, 1000, 0.01)
    loaded = load(npz(tmp_path, x=signals.transpose(layout), y=np.arange(30) % 2))
    assert loaded.shape == (1, 50, 3)
    assert np.ptp(loaded.train.images, axis=(0, 1, 2)).min() > 250
    row = int(loaded.test_names[0].removeprefix("index "))
    np.save(tmp_path / "one.npy", signals.transpose(layout)[row])
    assert (loaded.preparation.file(tmp_path / "one.npy") == loaded.test.images[0]).all()


def test_a_row_that_is_no_square_is_a_signal_unless_its_shape_is_given(tmp_path):
    x, y = pictures(shape=(6, 10, 1))
    source = table(tmp_path / "rows.csv", pixel_rows(x, y, header="label"))
    assert load(source).shape == (1, 60, 1)
    assert load(source, stored_shape=(6, 10, 1)).shape == (6, 10, 1)
    assert load(source, shape=(6, 10, 1)).shape == (6, 10, 1)


def test_a_model_dictates_the_size_and_the_channels(tmp_path):
    x, y = pictures()
    assert load(npz(tmp_path, x=x, y=y), shape=(12, 16, 3)).shape == (12, 16, 3)
    assert load(folders(tmp_path / "f", x, y), shape=(12, 16, 3)).shape == (12, 16, 3)
