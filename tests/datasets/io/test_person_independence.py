"""With an ID column, adding a person with any number of rows does not change other rows' values."""

import numpy as np
import pytest
from cell_styles import STYLES
from tables import format_csv, get_column_values, write_and_read_dataset

from peerfit.core.errors import InputError
from peerfit.strategies.schema_agreement import build_column_declarations

NEW_PERSON_ID = "new"


def read_private_dataset(directory, header, rows, separator=",", **options):
    """Read `rows` for a private run. Their first cell is the ID column, which `header` omits."""
    content = format_csv([["person", *header], *rows], delimiter=separator)
    return write_and_read_dataset(directory, content, "y", id="person", is_private=True, **options)


def parse_existing_people(directory, header, rows, separator):
    """Return the column declarations and the values of all but the new person, or None on error."""
    try:
        dataset = read_private_dataset(directory, header, rows, separator)
    except InputError as error:
        assert any(option in str(error) for option in ("type=", "dialect=")), error
        return None
    existing_rows = dataset.take_rows(dataset.ids != NEW_PERSON_ID)
    values = [get_column_values(column) for column in existing_rows.features.columns]
    return build_column_declarations(dataset, True), values


def make_styled_rows(person_ids, style_indices, first_row_number):
    """Return a row for each of `person_ids`, with a cell in each of the styles and a label."""
    rows = []
    for index, person_id in enumerate(person_ids):
        cells = [STYLES[style_index](first_row_number + index) for style_index in style_indices]
        rows.append([person_id, *cells, "ab"[index % 2]])
    return rows


@pytest.mark.parametrize("seed", range(6))
def test_adding_a_person_raises_or_leaves_other_rows_unchanged(tmp_path, seed):
    rng = np.random.default_rng(seed)
    comparison_count = 0
    for _ in range(30):
        header = [rng.choice(["a", "case_id"]), "b", "y"]
        separator = rng.choice([",", ";"])
        styles = rng.choice(len(STYLES), 2)
        person_ids = np.repeat(np.arange(rng.choice([1, 2, 9, 30])), rng.choice([1, 3]))
        rows = make_styled_rows(person_ids, styles, 0)
        expected = parse_existing_people(tmp_path, header, rows, separator)
        for row_count in (2, 12, 150, 600):
            new_styles = np.where(rng.random(2) < 0.5, styles, rng.choice(len(STYLES), 2))
            new_rows = make_styled_rows([NEW_PERSON_ID] * row_count, new_styles, len(rows))
            index = rng.choice([0, len(rows)])
            neighbouring_rows = [*rows[:index], *new_rows, *rows[index:]]
            actual = parse_existing_people(tmp_path, header, neighbouring_rows, separator)
            if expected and actual:
                assert actual == expected, (rows, new_rows[:3])
                comparison_count += 1
    assert comparison_count > 20


def test_decimal_commas_of_one_person_do_not_rescale_other_rows(tmp_path):
    header = ["x", "y"]
    rows = [[index, f"84,{index + 100}", "ab"[index % 2]] for index in range(400)]
    assert get_column_values(read_private_dataset(tmp_path, header, rows).features["x"])[0] == 84100
    rows += [[NEW_PERSON_ID, "12,5", "a"]] * 12
    with pytest.raises(InputError, match="`dialect=decimal-point` or `dialect=decimal-comma`"):
        read_private_dataset(tmp_path, header, rows)
    dataset = read_private_dataset(tmp_path, header, rows, dialect=("decimal-point",))
    values = get_column_values(dataset.features["x"])
    assert len(values) == len(rows)
    assert values[0] == 84100
    assert values[-1] == 12.5


def test_one_person_does_not_determine_the_decimal_mark_of_the_file(tmp_path):
    rows = [[NEW_PERSON_ID, "1,000", "12,5", "a"]] * 500
    rows += [[index, f"84,{index + 100}", 7, "ab"[index % 2]] for index in range(400)]
    with pytest.raises(InputError, match="dialect=decimal-point"):
        read_private_dataset(tmp_path, ["x", "z", "y"], rows)


@pytest.mark.parametrize("cell", ["HIV", "5 kg", "2024-01-31"])
def test_column_with_values_of_only_one_person_is_rejected(tmp_path, cell):
    rows = [[index, 0.5, "", "a"] for index in range(30)] + [[NEW_PERSON_ID, 0.5, cell, "b"]] * 5
    with pytest.raises(InputError, match="would decide how column 'z' is read"):
        read_private_dataset(tmp_path, ["x", "z", "y"], rows)


def test_target_unit_of_only_one_person_is_rejected(tmp_path):
    rows = [[index, 0.5, ""] for index in range(30)] + [[NEW_PERSON_ID, 0.5, "5 kg"]] * 5
    with pytest.raises(InputError, match="label"):
        read_private_dataset(tmp_path, ["x", "y"], rows)


def test_distinct_values_of_one_person_do_not_change_category_to_text(tmp_path):
    rows = [[index, ["red", "blue"][index % 2], "a"] for index in range(30)]
    rows += [[NEW_PERSON_ID, f"shade {index}", "b"] for index in range(10_001)]
    with pytest.raises(InputError, match="one person would decide if column 'x' is text"):
        read_private_dataset(tmp_path, ["x", "y"], rows)


def test_declared_type_resolves_a_sparse_column(tmp_path):
    rows = [[index // 20, "7" if index % 97 == 0 else "-", "a"] for index in range(400)]
    dataset = read_private_dataset(tmp_path, ["x", "y"], rows, types={"x": "number"})
    assert dataset.features["x"].present_mask.sum() == 5


@pytest.mark.parametrize(("person_count", "visit_count"), [(15, 20), (700, 3)])
@pytest.mark.parametrize("separator", ",;")
def test_repeated_visits_need_no_format_option(tmp_path, person_count, visit_count, separator):
    rng = np.random.default_rng(0)
    decimal_mark = "," if separator == ";" else "."
    rows = [["n", "person", "name", "day", "weight", "ward", "y"]]
    for index in range(person_count * visit_count):
        person = index // visit_count
        date = f"{rng.integers(1, 29):02}/{rng.integers(1, 13):02}/2024"
        weight = f"{rng.uniform(50, 90):.1f} kg".replace(".", decimal_mark)
        ward = rng.choice(["north", "south", "east"])
        rows.append([index + 1, person, f"name {person}", date, weight, ward, "ab"[index % 2]])
    content = format_csv(rows, delimiter=separator)
    dataset = write_and_read_dataset(tmp_path, content, "y", id="person", is_private=True)
    assert build_column_declarations(dataset, True) == {
        "name": ("text", ""),
        "day": ("date", ""),
        "weight": ("number", "kg"),
        "ward": ("category", ""),
    }


def test_one_row_in_another_encoding_is_rejected(tmp_path):
    utf8_rows = format_csv([["town", "y"], *[["Zürich", "a"], ["Genève", "b"]] * 3]).encode()
    content = utf8_rows + "Besançon,a\n".encode("cp1252")
    with pytest.raises(InputError, match="mixes UTF-8 with another encoding"):
        write_and_read_dataset(tmp_path, content, "y", is_private=True)
