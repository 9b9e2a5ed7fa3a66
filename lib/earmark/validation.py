"""Validation of arguments. An error names the parameter, its value and the valid values."""

from collections.abc import Collection


def check_choice(name: str, value: object, choices: Collection[object]) -> None:
    """Raise ValueError, listing `choices`, if `value` is not one of them."""
    if value not in list(choices):
        raise ValueError(f"{name} cannot be {value!r}. The choices are: {', '.join(map(str, choices))}")
