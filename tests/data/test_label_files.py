"""Images whose labels are in a file, and folders that are no classes."""

import json

import pytest
import torch

from ironmargin.data.kinds.containers import containers_among
from tests.data.helpers import CLASSES, encoded, everything, load, pictures, put, refusal, write_folder

X, Y = pictures(12)
NAMES = [CLASSES[label] for label in Y]


def images(root, pattern, x=X):
    for index, image in enumerate(x):
        put(root / pattern.format(index=index, name=NAMES[index]), encoded(image))


def table(file, header, pattern):
    rows = [pattern.format(index=index, name=name) for index, name in enumerate(NAMES)]
    return put(file, "\n".join([header, *reversed(rows)]).strip())


def assert_labelled(data, split):
    """Each of X is in the split once, under its own class."""
    found = (everything(split) * 255).round().byte().permute(0, 2, 3, 1)
    pairs = {(image.numpy().tobytes(), data.class_names[y]) for image, y in zip(found, split.labels, strict=True)}
    assert len(split) == len(X) and pairs == {(image.tobytes(), name) for image, name in zip(X, NAMES, strict=True)}


@pytest.mark.parametrize(
    ("files", "name", "header", "row"),
    [
        ("train_images/{index}.png", "train.csv", "image_id,label", "{index},{name}"),
        ("train/{index}.png", "trainLabels.csv", "id,breed", "{index},{name}"),
        ("train/train/{index}.png", "train.csv", ",kind,id", "7{index},{name},{index}.png"),
        ("images/a.{index}.PNG", "labels.csv", "Labels 2024\nage;file;Class", "3,5;a.{index};{name}"),
        ("images/{index}.png", "train.tsv", "path\tlabel", "D:\\set\\images\\{index}.jpg\t{name}"),
        ("{index}.png", "metadata.csv", "file_name,label", "{index}.png,{name}"),
        ("train/{index}.png", "train/metadata.csv", "file_name,label", "{index}.png,{name}"),
        ("photos/{index}.png", "metadata.jsonl", "", '{{"file_name": "photos/{index}.png", "label": "{name}"}}'),
        ("images/{index:04}.png", "labels.csv", "id,label", "{index},{name}"),
        ("images/{index}.png", "labels.csv", "", "{index}.png,{name}"),
    ],
)
def test_the_usual_layouts_need_no_option(files, name, header, row, tmp_path):
    images(tmp_path, files)
    table(tmp_path / name, header, row)
    data = load(tmp_path)
    assert data.class_names == CLASSES and not data.warnings
    assert_labelled(data, data.unseen())


@pytest.fixture
def competition(tmp_path):
    images(tmp_path, "train_images/{index}.png")
    images(tmp_path, "test_images/{index}.png", pictures(5, seed=1)[0])
    table(tmp_path / "train.csv", "image_id,label", "{index},{name}")
    put(tmp_path / "test.csv", "image_id\n0\n1\n")
    put(tmp_path / "sample_submission.csv", "image_id,label\n0,ant\n1,ant\n")
    return tmp_path


def test_a_competitions_unlabelled_images_are_left_out_aloud(competition):
    data = load(competition)
    assert_labelled(data, data.unseen())
    assert any("5 images that have no label" in note and "test_images" in note for note in data.notes)


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("99,ant", "row 14, column 'image_id': there is no image '99'"),
        ("0,bee", "Multi-label classification is not supported"),
        ("1,", "row 14, column 'label': the label is missing"),
    ],
)
def test_a_faulty_row_is_named(rows, message, competition):
    put(competition / "train.csv", f"{(competition / 'train.csv').read_text()}\n{rows}")
    assert message in refusal(competition)


def test_mistakes_name_their_cure(competition):
    assert f"Did you mean {competition / 'train.csv'}?" in refusal(competition, label_file="train.csv")
    assert "No column" in refusal(competition, label_file=put(competition / "x.csv", "a,label\nu,p\nv,q\n"))
    assert "is a file" in refusal(competition / "train.csv", label_file=competition / "train.csv")
    images(competition, "train_masks/{index}.png")
    assert "could be 'train_images/11.png', 'train_masks/11.png'" in refusal(competition)
    assert load(competition / "train_images", label_file=competition / "train.csv").class_names == CLASSES
    assert "--label-file" in load(competition / "train.csv").warnings[0]
    (competition / "train.csv").unlink()
    assert "--label-file" in refusal(competition)


def test_splits_come_from_a_column_a_tables_name_or_the_folders(tmp_path):
    other = pictures(12, seed=1)[0]
    for root in "abc":
        images(tmp_path / root, "train/{index}.png", other)
        images(tmp_path / root, "test/{index}.png")
    table(tmp_path / "a/metadata.csv", "file_name,label", "train/{index}.png,{name}\ntest/{index}.png,{name}")
    for split in ("train", "test"):
        table(tmp_path / f"b/{split}/metadata.csv", "file_name,label", "{index}.png,{name}")
    table(tmp_path / "c/labels.csv", "id,split,kind", "{index},train,{name}\n{index},test,{name}")
    for data in (load(tmp_path / root) for root in "abc"):
        assert_labelled(data, data.test)
        assert data.split_record == {"kind": "given", "train": 12, "test": 12}


@pytest.fixture
def tiny(tmp_path):
    images(tmp_path, "train/{name}/images/{index}.JPEG", pictures(12, seed=1)[0])
    images(tmp_path, "val/images/val_{index}.JPEG")
    images(tmp_path, "test/images/test_{index}.JPEG", pictures(3, seed=2)[0])
    table(tmp_path / "val/val_annotations.txt", "", "val_{index}.JPEG\t{name}\t0\t0\t15\t15")
    return tmp_path


def test_tiny_imagenet(tiny):
    for data in (load(tiny), load(tiny, label_file=tiny / "val/val_annotations.txt")):
        assert data.class_names == CLASSES and len(data.train) == 12
        assert_labelled(data, data.test)
    again = load(tiny, preprocessing=data.preprocessing, for_training=False)
    assert again.fingerprint == data.fingerprint
    (tiny / "val/val_annotations.txt").unlink()
    data = load(tiny)
    assert data.class_names == CLASSES and "'test', 'val'" in data.warnings[0] and "--label-file" in data.warnings[0]


def test_a_run_that_took_containers_for_classes_still_gets_its_data(tiny):
    recorded = {"kind": "image", "shape": [3, 10, 12], "classes": [*CLASSES, "images"]}
    data = load(tiny, preprocessing=recorded)
    assert data.split_record == {"kind": "given", "train": 12, "validation": 12, "test": 3}


def test_a_named_list_wins_over_folders_and_may_hold_indices(tmp_path):
    write_folder(tmp_path / "data", X, [0] * 6 + [1] * 6, ["2023", "2024"])
    rows = "".join(f"{2023 + index // 6}/{index:03}.png {label}\n" for index, label in enumerate(Y))
    data = load(tmp_path / "data", label_file=put(tmp_path / "list.txt", rows), classes=CLASSES)
    assert_labelled(data, data.unseen())
    put(tmp_path / "data/labels.csv", "file,label\n" + rows.replace(" ", ","))
    assert "--label-file" in load(tmp_path / "data").warnings[0]


def test_a_table_that_names_no_image_is_the_data(tmp_path):
    images(tmp_path, "figures/{index}.png", X[:2])
    table(tmp_path / "train.csv", "size,label", "{index},{name}")
    data = load(tmp_path)
    assert data.kind == "table" and torch.equal(everything(data.unseen())[:, 0], torch.arange(11.0, -1, -1))


@pytest.mark.parametrize(
    "names",
    [
        ["train_images", "test_images"],
        ["HAM10000_images_part_1", "HAM10000_images_part_2"],
        ["seg_train", "seg_test", "seg_pred"],
        ["images", "masks"],
        ["Images"],
        ["val2017"],
    ],
)
def test_names_that_are_no_classes(names):
    assert containers_among([*names, "cat"]) == set(names)


@pytest.mark.parametrize(
    "names",
    [
        ["bus", "train"],
        ["valid", "invalid"],
        ["cat_images", "dog_images"],
        ["猫_images", "犬_images"],
        ["bullet_train", "test_tube"],
        ["masks", "no_masks"],
        ["class_1", "class_2"],
    ],
)
def test_names_that_are_classes(names):
    assert not containers_among(names)


def test_class_folders_are_found_inside_containers(tmp_path):
    images(tmp_path / "a", "seg_train/seg_train/{name}/{index}.png", pictures(12, seed=1)[0])
    images(tmp_path / "a", "seg_test/seg_test/{name}/{index}.png")
    images(tmp_path / "b", "images/{name}/{index}.png")
    put(tmp_path / "b/meta/classes.json", json.dumps(CLASSES))
    for data in (load(tmp_path / root) for root in "ab"):
        assert_labelled(data, data.unseen())


def test_classes_vouches_for_a_name_that_looks_like_a_split(tmp_path):
    write_folder(tmp_path, X, Y, ["control", "sham", "test"])
    assert "--classes" in refusal(tmp_path)
    assert load(tmp_path, classes="control,sham,test").class_names == ["control", "sham", "test"]


def test_a_column_of_0_and_1_for_each_class(tmp_path):
    rows = [
        f"{index}.png, " + ", ".join(str(int(name == each)) for each in CLASSES) for index, name in enumerate(NAMES)
    ]
    for split in ("train", "test"):
        images(tmp_path, split + "/{index}.png")
        file = put(tmp_path / split / "_classes.csv", "\n".join(["filename, ant, bee, cow", *rows]))
    data = load(tmp_path)
    assert_labelled(data, data.train)
    assert_labelled(data, data.test)
    put(file, file.read_text().replace("0.png, 1, 0", "0.png, 1, 1"))
    assert "row 2, marks 2 classes" in refusal(tmp_path)
    assert load(tmp_path, label="bee").class_names == ["0", "1"]


@pytest.mark.parametrize("header", ["Unnamed: 0,id", "index,id", "patient,image_id", "patient,id", "id,scan"])
def test_other_numbers_do_not_pass_for_the_names_of_images(header, tmp_path):
    images(tmp_path, "images/{index}.png")
    put(tmp_path / "labels.csv", f"{header},label\n" + "".join(f"{11 - n},{n},{NAMES[n]}\n" for n in range(12)))
    if header in ("patient,id", "id,scan"):
        assert "could name the images" in refusal(tmp_path)
    else:
        data = load(tmp_path)
        assert_labelled(data, data.unseen())


@pytest.mark.parametrize("row", ["{index},{name}", "train/{index}.png,{name}"])
def test_a_test_image_does_not_stand_in_for_a_missing_one(row, tmp_path):
    for split in ("train", "test"):
        images(tmp_path, split + "/{index}.png")
    table(tmp_path / "train.csv", "file,label", row)
    (tmp_path / "train/4.png").unlink()
    assert "row 9, column 'file': there is no image" in refusal(tmp_path)


def test_names_may_differ_only_far_up_a_path_from_elsewhere(tmp_path):
    images(tmp_path, "train/patient{index}/study/front.png")
    file = table(tmp_path / "train.csv", "path,finding", "v1/train/patient{index}/study/front.png,{name}")
    data = load(tmp_path, label_file=file)
    assert_labelled(data, data.unseen())


def test_folders_that_no_column_bears_out_get_a_warning(tmp_path):
    write_folder(tmp_path / "a", X, [0, 1] * 6, ["ward 1", "ward 2"])
    write_folder(tmp_path / "b", X, Y)
    for root in "ab":
        table(tmp_path / root / "train.csv", "file,age,finding", "{index:03}.png,4{index},is {name}")
    assert "no column of train.csv" in load(tmp_path / "a").warnings[0] and not load(tmp_path / "b").warnings
    rows = "".join(f"{n:03}.png,{int(y == 0)},{int(y == 1)},{int(y == 2)}\n" for n, y in enumerate(Y))
    put(tmp_path / "b/train.csv", "file,ant,bee,cow\n" + rows)
    assert not load(tmp_path / "b").warnings


def test_masks_in_a_class_folder_get_a_warning(tmp_path):
    write_folder(tmp_path / "a", X, Y, ["mask", "no mask", "scarf"])
    for kind in ("images", "masks"):
        images(tmp_path / "b", "{name}/" + kind + "/{index}.png")
    assert not load(tmp_path / "a").warnings and "count as examples of 'ant'" in load(tmp_path / "b").warnings[0]
