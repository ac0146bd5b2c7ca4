import gzip
import random
import re

import pandas as pd
import pytest

from fleettrain.data import ImageFolder, ImageList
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
    "label first": rows("{1} {0}\n"),
    "label first, with a header": "label,path\n" + rows('{1},"{0}"\n'),
    "further columns": ",path,label,source\n" + rows('0,"{}",{},web\n'),
    "remarks": "p,breed,Remarks\n" + rows('"{}",{},blurred\n'),
    "title": "My photos\n\nImage;Class\n" + rows("{};{}\n"),
    "no extensions": "id\tbreed\n" + re.sub(r"\.\w+", "", rows("{}\t{}\n")),
    "no extensions or header": re.sub(r"\.\w+", "", CLEAN),
    "json lines": rows('{{"file": "{}", "label": {}, "tags": []}}\n'),
    "gzip": gzip.compress(CLEAN.encode()),
}


@pytest.mark.parametrize("form", SAVED)
def test_a_list_reads_the_same_however_it_was_saved(read, tmp_path, form):
    reader = read(SAVED[form])
    assert reader.paths == [str(tmp_path / name) for name in NAMES]
    assert (epoch(reader)[1].tolist(), reader.count(), reader.num_classes) == (LABELS, 3, 8)


REFUSED = {
    "negative": (CLEAN + "\nn01/a.JPEG -1", "line 5: expected a path and then a label.*-1"),
    "a name among numbers": (CLEAN + "n01/a.JPEG cat", "line 4: expected.*cat"),
    "fraction": ("n01/a.JPEG 1.5", "line 1: expected"),
    "huge": ("n01/a.JPEG 9999999999", "line 1: expected"),
    "label missing": (CLEAN + "n01/a.JPEG", "line 4: some lines have a label"),
    "first label missing": ("n01/a.JPEG\n" + CLEAN, "line 2: some lines have a label"),
    "row numbers": ("".join(f"{n} n01/a.JPEG\n" for n in range(3)), "line 1.*count the rows"),
    "row number first": ("0,n01/a.JPEG,3", "line 1: a label or row number comes before"),
    "several labels": (CLEAN + "n01/a.JPEG\t0,1,0", "line 4: several fields follow the path"),
    "annotation": ("n01/a.JPEG xml/a.xml", "line 1: .*no classification list"),
    "boxes": ("n01/a.JPEG 3 10 10 50 50", "line 1: several fields.*label=1"),
    "a name and more": ("n01/a.JPEG,cat,web", "line 1: several fields"),
    "uneven flags": ("n01/a.JPEG 0,1\nn01/a.JPEG 0,1,1", "line 2: expected 2 labels"),
    "two labels": ("path,breed,age\nn01/a.JPEG,pug,3", "could be 'breed' or 'age'.*label="),
    "no label": ("path,split\nn01/a.JPEG,train", "could be 'split'.*label=False"),
    "masks": ("image,mask\nn01/a.JPEG,n02/my photo 2.jpg", "image=.*no classification list"),
    "annotations": ("image,truth\nn01/a.JPEG,a.xml", "'truth'.*no classification list"),
    "box columns": ("path,xmin,label\nn01/a.JPEG,5,1", "'xmin'.*no classification list"),
    "tags": ("p,t\nn01/a.JPEG,a\nn01/a.JPEG,b\nn01/a.JPEG,a b", "row 3.*one class or several"),
    "empty label": ("p,t\nn01/a.JPEG,a\nn01/a.JPEG,", "row 2.*column 't'.*missing"),
    "short row": ("p,t\nn01/a.JPEG,a\nn01/a.JPEG", "row 2.*expected 2 fields"),
    "ids elsewhere": ("id,breed\n000bec18,pug", "'000bec18', are not in .*root="),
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
    assert "skip_bad" not in "".join(reader.skipped.values())  # that advice has been taken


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


def test_columns_can_be_named_or_numbered(read, tmp_path):
    table = "path\tbreed\tage\n" + rows("{}\tpug\t{}\n")
    assert read(table, label="age").labels.tolist() == LABELS
    assert read(table, image="path", label=False).labelled is False
    assert read(rows("9\t{}\t{}\tweb\n"), label=2).labels.tolist() == LABELS
    assert read("id,image\n0,n01/a.JPEG").labelled is read("image\nn01/a").labelled is False
    with pytest.raises(DataError, match="Did you mean 'breed'"):
        read(table, label="bread")
    frame = pd.DataFrame({"y": LABELS, "x": NAMES})
    frame.to_parquet(tmp_path / "list.parquet")
    for reader in (ImageList(frame, tmp_path), ImageList(tmp_path / "list.parquet")):
        assert (reader.paths, reader.labels.tolist()) == (read(CLEAN).paths, LABELS)


def test_numbered_files_are_not_taken_for_the_labels(read, tmp_path):
    paths = [str(save(tmp_path / f"{number}.png")) for number in range(3)]
    reader = read("has_cat,id\n1,0\n0,1\n1,2\n")
    assert (reader.paths, reader.labels.tolist()) == (paths, [1, 0, 1])
    save(tmp_path / "2.jpg")
    with pytest.raises(DataError, match=r"could be 2\.jpg or 2\.png"):
        read("id,label\n2,0\n")


def test_class_names_keep_their_training_numbers(read, tmp_path):
    train = read("n01/a.JPEG pug\nn02/my photo 2.jpg golden retriever\nn01/a pug")
    assert (train.classes, train.labels.tolist()) == (["golden retriever", "pug"], [1, 0, 1])
    val = read("id,breed\nn01/a,pug")
    val.follow(train.vocabulary())
    assert (epoch(val)[1].tolist(), val.num_classes) == ([1], 2)
    save(tmp_path / "folders/pug/a.jpg")
    (folder := ImageFolder(tmp_path / "folders")).follow(train.vocabulary())
    assert folder.labels.tolist() == [1]
    with pytest.raises(DataError, match="were numbers"):
        read("n01/a.JPEG pug").follow(read(CLEAN).vocabulary())


def test_several_labels_are_a_row_of_flags(read):
    plain = read("n01/a.JPEG\t0,1,1\nn02/my photo 2.jpg\t1,0,0\n")
    table = "path,a,b,c\nn01/a.JPEG,0,1,1\nn02/my photo 2.jpg,1,0,0\n"
    for reader in (plain, named := read(table, label=["a", "b", "c"])):
        labels = epoch(reader)[1]
        assert (labels.dtype.name, labels.tolist()) == ("float32", [[0, 1, 1], [1, 0, 0]])
        assert reader.num_classes == 3 and reader.fingerprint() == plain.fingerprint()
    with pytest.raises(DataError, match="Keep that order"):
        read(table, label=["b", "a", "c"]).follow(named.vocabulary())


def test_damaged_lists_give_rows_or_a_data_error(read):
    rng, outcomes = random.Random(0), set()
    forms = [text.encode() for text in SAVED.values() if isinstance(text, str)]
    for _ in range(400):
        text = bytearray(rng.choice([*forms, b"n01/a.JPEG 0,1\n" * 2, b"n01/a.JPEG cat\n" * 2]))
        for _ in range(rng.randrange(1, 4)):
            at = rng.randrange(len(text))
            text[at : at + rng.choice([0, 1, 9])] = [rng.choice(b'",; \t\n\r\0\xff/.1a')]
        try:
            reader = read(bytes(text))
            assert len(reader.labels) == len(reader) and reader.fingerprint()
            outcomes.add("read")
        except DataError as error:
            assert "train.txt" in str(error)
            outcomes.add("refused")
    assert outcomes == {"read", "refused"}
