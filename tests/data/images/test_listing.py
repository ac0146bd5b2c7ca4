import gzip
import random

import pytest

from fleettrain.data import ImageList
from fleettrain.errors import DataError
from tests.data.images.pictures import epoch, save

NAMES = ["n01/a.JPEG", "n02/my photo 2.jpg", "猫/图,片.png"]
LABELS = [3, 7, 5]
CLEAN = "".join(f"{name} {label}\n" for name, label in zip(NAMES, LABELS, strict=True))


@pytest.fixture
def read(tmp_path):
    for name in NAMES:
        save(tmp_path / name)

    def read(text, **options):
        (tmp_path / "train.txt").write_bytes(text if isinstance(text, bytes) else text.encode())
        return ImageList(tmp_path / "train.txt", size=8, **options)

    return read


def rows(template):
    return "".join(template.format(*row) for row in zip(NAMES, LABELS, strict=True))


SAVED = {
    "clean": CLEAN,
    "tabs": rows("{}\t{}\n"),
    "windows": "\ufeff" + rows("{} {}\r\n").replace("/", "\\"),
    "loose": "\n" + rows(" {}   {} \t\n\n").rstrip(),
    "csv": "file,label\n" + rows('"{}",{}\n') + ",\n",
    "another header": "图片,has_cactus\n" + rows("{},{}\n"),
    "floats": rows("{};{}.0\n"),
    "joined files": rows("\ufeff{} {}\n"),
    "gzip": gzip.compress(CLEAN.encode()),
}


@pytest.mark.parametrize("form", SAVED)
def test_a_list_reads_the_same_however_it_was_saved(read, tmp_path, form):
    reader = read(SAVED[form])
    assert reader.paths == [str(tmp_path / name) for name in NAMES]
    assert (epoch(reader)[1].tolist(), reader.count(), reader.num_classes) == (LABELS, 3, 8)


REFUSED = {
    "negative": (CLEAN + "\nn01/a.JPEG -1", "line 5: expected a path and then a label.*-1"),
    "name": ("n01/a.JPEG cat", "line 1: expected.*cat"),
    "fraction": ("n01/a.JPEG 1.5", "line 1: expected"),
    "huge": ("n01/a.JPEG 9999999999", "line 1: expected"),
    "label missing": (CLEAN + "n01/a.JPEG", "line 4: some lines have a label"),
    "first label missing": ("n01/a.JPEG\n" + CLEAN, "line 2: some lines have a label"),
    "label first": ("3 n01/a.JPEG", "must be `path label`"),
    "row number first": ("0,n01/a.JPEG,3", "line 1: a label or row number comes before"),
    "several labels": (CLEAN + "n01/a.JPEG\t0,1,0", "line 4: several fields follow the path"),
    "annotation": ("n01/a.JPEG xml/a.xml", "line 1: several fields follow the path"),
    "more columns": ("path,label,width\nn01/a.JPEG,3,96", "line 1: the header names 3 columns"),
    "long": ("x" * 9000 + " 1", "line 1.*limit of 8192 bytes"),
    "utf-16": (CLEAN.encode("utf-16"), "line 1.*UTF-16"),
    "old mac": (CLEAN.replace("\n", "\r"), "line 1.*bare CR"),
    "empty": ("\n", "no rows"),
}


@pytest.mark.parametrize("case", REFUSED)
def test_refusals_name_the_file_the_line_and_the_cause(read, case):
    text, message = REFUSED[case]
    with pytest.raises(DataError, match=rf"train\.txt.*{message}"):
        read(text)


def test_the_root_is_found_or_given(read, tmp_path):
    with pytest.raises(DataError, match=r"'b\.jpg', are not in .*root="):
        read("b.jpg 0")
    inside = save(tmp_path / "train/b.jpg")
    assert read("b.jpg 0").paths == read(f"{inside} 0").paths == [str(inside)]
    beside = save(tmp_path / "b.jpg")
    with pytest.raises(DataError, match=r"in both .*root="):
        read("b.jpg 0")
    assert read("b.jpg 0", root=tmp_path).paths == [str(beside)]


def test_a_missing_first_image_does_not_hide_the_root(read, tmp_path):
    reader = read("gone.jpg 1\n" + CLEAN, skip_bad=True)
    assert (list(reader.skipped), reader.count()) == ([str(tmp_path / "gone.jpg")], 3)


def test_several_lists_each_have_their_own_root(tmp_path):
    images = [save(tmp_path / f"part{part}/x.jpg") for part in (0, 1)]
    for part in (0, 1):
        (tmp_path / f"part{part}.txt").write_text(f"x.jpg {part}")
    reader = ImageList(tmp_path / "*.txt")
    assert (reader.paths, reader.labels.tolist()) == (list(map(str, images)), [0, 1])


def test_bare_paths_can_be_predicted_but_not_trained_on(read):
    reader = read("\n".join(NAMES))
    assert reader.labelled is False
    assert [field.shape for field in epoch(reader)] == [(3, 3, 8, 8)]
    with pytest.raises(DataError, match="no labels"):
        epoch(reader, training=True)


def test_random_names_and_labels_come_back_unchanged(read, tmp_path):
    rng = random.Random(0)
    names = ["a" + "".join(rng.choices("b1 ,;.#/é猫\t\u2028", k=9)) + "7" for _ in range(300)]
    labels = [rng.randrange(10**n % 2**31) for n in rng.choices(range(1, 10), k=300)]
    gaps = rng.choices([" ", "\t", " \t ", ", "], k=300)
    lines = map("{}{}{}\n".format, names, gaps, labels)
    reader = read(CLEAN + "".join(lines))
    assert reader.paths[3:] == [f"{tmp_path}/{name}" for name in names]
    assert reader.labels[3:].tolist() == labels
