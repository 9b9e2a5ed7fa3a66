import pytest

from earmark.training import SEEDS
from earmark_studies.parameters import check_parameters, list_dataset_choices

RULES = {"budget": ("quick", "paper"), "seed": SEEDS, "download": bool, "path": str}
VALID_PARAMETERS = {"budget": "quick", "seed": 0, "download": False, "path": ""}


def test_valid_parameters_are_returned():
    assert (
        check_parameters(VALID_PARAMETERS | {"other": 1, "In": ["# Parameters\nseed = 0\n"]}, **RULES)
        == VALID_PARAMETERS
    )


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"In": ["# Parameters\nsed = 1\n"]}, "'sed'. The parameters are: budget, seed, download"),
        ({"budget": "Quick"}, "The choices are: quick, paper"),
        ({"seed": 1.0}, "whole number"),
        ({"seed": True}, "whole number"),
        ({"download": "false"}, "type bool"),
        ({"path": 20240501}, "use -r"),
    ],
)
def test_a_mistake_lists_what_is_valid(change, message):
    with pytest.raises(ValueError, match=message):
        check_parameters(VALID_PARAMETERS | change, **RULES)


def test_a_dataset_may_be_a_directory(tmp_path):
    assert str(tmp_path) in list_dataset_choices(["esc10"], str(tmp_path))
    assert not {"", "esc-10"} & {*list_dataset_choices(["esc10"], ""), *list_dataset_choices(["esc10"], "esc-10")}
