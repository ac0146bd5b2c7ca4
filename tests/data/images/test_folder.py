import pytest

from fleettrain.data import ImageFolder, ImageList
from fleettrain.errors import DataError
from tests.data.images.pictures import epoch, save


def make(root, *names, **options):
    for name in names:
        save(root / name)
    return ImageFolder(root, size=8, **options)


def test_classes_are_the_sorted_visible_folders(tmp_path, capsys):
    clutter = [".ipynb_checkpoints/a.jpg", "__MACOSX/a.jpg", "cat/._a.jpg", "cat/_SUCCESS"]
    images = ["_other/_DSC1.JPG", "cat/a.jpg", "dog/deep/b.jpeg", "猫/a.png"]
    reader = make(tmp_path, *reversed(images), *clutter)
    assert reader.paths == [str(tmp_path / name) for name in images]
    assert (reader.classes, reader.num_classes) == (["_other", "cat", "dog", "猫"], 4)
    assert epoch(reader)[1].tolist() == [0, 1, 2, 3]
    assert capsys.readouterr().err == ""


def test_files_that_are_left_out_are_reported(tmp_path, capsys):
    assert make(tmp_path, "cat/a.jpg", "cat/notes.txt", "loose.jpg").count() == 1
    assert "ignoring 2 files" in capsys.readouterr().err


def test_links_are_followed_but_not_in_circles(tmp_path):
    make(tmp_path, "elsewhere/b.jpg", "root/cat/a.jpg")
    (tmp_path / "root/dog").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "root/cat/up").symlink_to("..")
    assert make(tmp_path / "root").labels.tolist() == [0, 1]


def test_validation_takes_the_class_numbers_of_training(tmp_path):
    train = make(tmp_path / "a", "ant/a.jpg", "bee/a.jpg", "cat/a.jpg")
    val = make(tmp_path / "b", "bee/a.jpg", "cat/deep/a.jpg")
    for _ in range(2):
        val.follow(train.vocabulary())
        assert (epoch(val)[1].tolist(), val.num_classes) == ([1, 2], 3)
    assert make(tmp_path / "b", classes=["cat", "ant", "bee"]).labels.tolist() == [2, 0]
    with pytest.raises(DataError, match=r"cats is not a class of the training data.*'cat'"):
        make(tmp_path / "c", "cats/a.jpg").follow(train.vocabulary())


@pytest.mark.parametrize(("lines", "folder"), [("x/a.jpg 9\ny/a.jpg 4", "y"), ("", "4")])
def test_a_folder_follows_a_list_by_folder_name_or_else_by_number(tmp_path, lines, folder):
    save(tmp_path / "x/a.jpg")
    (tmp_path / "train.txt").write_text(lines or "x/a.jpg 9\nx/b.jpg 4")
    val = make(tmp_path / "val", f"{folder}/a.jpg")
    val.follow(ImageList(tmp_path / "train.txt").vocabulary())
    assert val.labels.tolist() == [4]


def test_a_flat_folder_has_no_labels(tmp_path):
    reader = make(tmp_path, "a.jpg", "b.jpg")
    assert reader.labelled is False and len(epoch(reader)) == 1


def test_wrong_folders_are_explained(tmp_path):
    with pytest.raises(DataError, match="gone: cannot list"):
        make(tmp_path / "gone")
    with pytest.raises(DataError, match="has no images"):
        make(tmp_path, "cat/notes.txt")
    with pytest.raises(DataError, match="splits, not classes"):
        make(tmp_path, "train/cat/a.jpg", "test/cat/a.jpg")


def test_stated_classes_are_never_overridden(tmp_path):
    trained = make(tmp_path / "a", "ant/a.jpg", "bee/a.jpg").vocabulary()
    agrees = make(tmp_path / "a", classes=["ant", "bee", "cat"])
    agrees.follow(trained)
    assert (agrees.labels.tolist(), agrees.num_classes) == ([0, 1], 3)
    disagrees = make(tmp_path / "a", classes=["bee", "ant"])
    with pytest.raises(
        DataError, match="gives 'ant' the number 1, but the training data gave it 0"
    ):
        disagrees.follow(trained)
    disagrees.follow({})
    disagrees.follow_in_training(trained)
    assert disagrees.labels.tolist() == [1, 0]


def test_further_training_keeps_class_numbers_or_starts_another_task(tmp_path):
    trained = make(tmp_path / "a", "ant/a.jpg", "cat/a.jpg").vocabulary()

    def labels(*names):
        reader = make(tmp_path / "-".join(names), *(f"{name}/a.jpg" for name in names))
        before = reader.fingerprint()
        reader.follow_in_training(trained)
        assert reader.fingerprint() == before
        return reader.labels.tolist()

    assert labels("cat") == [1]
    assert labels("ant", "cat", "dog") == labels("x", "y", "z") == [0, 1, 2]
    with pytest.raises(DataError, match=r"pass classes=\['ant', 'cat', 'bee'\]"):
        labels("ant", "bee", "cat")


def test_a_list_that_numbers_the_training_classes_otherwise_is_refused(tmp_path):
    trained = make(tmp_path / "a", "10/a.jpg", "2/a.jpg").vocabulary()
    (tmp_path / "right").write_text("a/10/a.jpg 0\na/2/a.jpg 1")
    (tmp_path / "wrong").write_text("a/10/a.jpg 1\na/2/a.jpg 0")
    ImageList(tmp_path / "right").follow(trained)
    with pytest.raises(DataError, match="folder '10' as 1, but the training data gave that class"):
        ImageList(tmp_path / "wrong").follow(trained)
