"""Class names and labels as other programs write them."""

import pytest

from bimim.errors import UserError
from finetune.data.class_schema import ClassSchema, read_legend
from helpers.label_data import count_labels, write_csv, write_images


@pytest.mark.parametrize(
    "text",
    [
        "name\nwater\n#2 crop",
        "# exported legend\nwater\n#2 crop\n",
        'Land cover:\n\n"water"\n"#2 crop"',
        "Legend\n2 #2 crop\n1 water",
        "#2 crop,2\nwater,1",
        "#2 crop\t2\nwater = 1",
    ],
)
def test_name_list_is_not_shifted_by_headings_or_trailing_codes(tmp_path, text):
    (tmp_path / "class_names.txt").write_text(text)
    assert read_legend(tmp_path / "class_names.txt").names == {1: "water", 2: "#2 crop"}


def test_name_list_with_one_missing_code_is_rejected(tmp_path):
    (tmp_path / "class_names.txt").write_text("3 water\n2 crop\ntown")
    with pytest.raises(UserError, match="line 3 has no code"):
        read_legend(tmp_path / "class_names.txt")


@pytest.mark.parametrize(
    ("header", "cells"),
    [
        (["labels"], [["['a', 'b, c']"], ["[]"], ["['a']"]]),
        (["labels"], [["['a' 'b, c']"], ["[]"], ['["a"]']]),
        (["a", "b, c"], [["1.0", "1.0"], ["0.0", "0.0"], ["1.0", "0.0"]]),
    ],
)
def test_multiple_labels_as_pandas_writes_them(tmp_path, header, cells):
    rows = [[name, *row] for name, row in zip(write_images(tmp_path / "data", 3), cells, strict=True)]
    table = write_csv(tmp_path / "data/table.csv", ["path", *header], rows)
    assert count_labels(table) == {(0, "a"): 2, (1, "b, c"): 1}


def test_class_names_match_in_either_unicode_form():
    composed, decomposed = "for\u00eat", "fore\u0302t"
    assert ClassSchema([0, 1], ["a", composed]).find_index(None, decomposed) == 1
    assert ClassSchema([0, 1], ["a", decomposed]).find_index(None, composed) == 1
