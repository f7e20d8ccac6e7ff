import clips
import numpy as np
import pytest
from clips import CLIPS, FEATURES, GROUPS, LABELS

from spot_jax.errors import SpotError


def load_first_split(directory, name="ucf101", **data):
    return clips.load_clip_dataset(directory, name, splits="split_1", **data)


def compute_same_group_mask(groups):
    return groups[:, None] == groups[None]


def assert_true_groups(dataset):
    expected = GROUPS[clips.get_row_indices(dataset.task.rows)]
    np.testing.assert_array_equal(
        compute_same_group_mask(dataset.task.groups), compute_same_group_mask(expected)
    )
    assert dataset.notes == ()


@pytest.mark.parametrize(
    ("name", "template"),
    [
        ("ucf101", "/clips/{row}/v_YoYo_g{group:02}_c{row:02}.avi"),
        ("hmdb51", "April_{group}_brush_hair_u_nm_np{row}_ba_goo_{row}.avi"),
        ("olympics", "6qsz_{group}_{row:05}_00464"),
    ],
)
def test_group_pattern_extracts_source_video_from_clip_name(tmp_path, name, template):
    names = [template.format(row=row, group=group) for row, group in enumerate(GROUPS)]
    clips.write_benchmark(tmp_path, image_files=np.array(names, object))
    assert_true_groups(load_first_split(tmp_path, name))


def test_groups_are_read_from_xu_label_file(tmp_path):
    clips.write_benchmark(tmp_path)
    clips.write_xu_files(tmp_path)
    assert_true_groups(load_first_split(tmp_path))
    assert load_first_split(tmp_path, groups="None").task.groups is None


def test_xu_label_file_in_different_order_is_rejected(tmp_path):
    clips.write_benchmark(tmp_path)
    clips.write_xu_files(tmp_path, Label=np.roll(LABELS, 1) + 1)
    unused_note, inferred_note = load_first_split(tmp_path).notes
    assert "Label.mat: its clips are not the rows of i3d.mat" in unused_note
    assert "guessed" in inferred_note
    with pytest.raises(SpotError, match="in the same order"):
        load_first_split(tmp_path, groups="Label.mat")


@pytest.mark.parametrize("lines", [CLIPS, [f"video {group}" for group in GROUPS]])
def test_groups_are_read_from_text_file(tmp_path, lines):
    clips.write_benchmark(tmp_path)
    (tmp_path / "names.txt").write_bytes(("\ufeff" + "\r\n".join(lines) + "\r\n\r\n").encode())
    assert_true_groups(load_first_split(tmp_path, groups="names.txt"))


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        (CLIPS[1:], "has 479 names, but i3d.mat has 480 rows"),
        ([*CLIPS[:-1], "other"], "name 480, 'other', does not match"),
        (map(str, range(480)), "no two rows have the same name"),
    ],
)
def test_invalid_group_names_are_rejected(tmp_path, lines, message):
    clips.write_benchmark(tmp_path)
    (tmp_path / "names.txt").write_text("\n".join(lines))
    with pytest.raises(SpotError, match=message):
        load_first_split(tmp_path, groups="names.txt")


def test_inferred_groups_contain_true_groups_and_ignore_test_rows(tmp_path):
    clips.write_benchmark(tmp_path)
    dataset = load_first_split(tmp_path)
    groups, training = dataset.task.groups, clips.get_row_indices(dataset.task.rows)
    assert compute_same_group_mask(groups)[compute_same_group_mask(GROUPS[training])].all()
    assert len(set(groups)) == 8 * 5

    noisy = np.random.default_rng(0).standard_normal(FEATURES.shape)
    noisy[training] = FEATURES[training]
    clips.write_benchmark(tmp_path, features=noisy.T)
    np.testing.assert_array_equal(load_first_split(tmp_path).task.groups, groups)
