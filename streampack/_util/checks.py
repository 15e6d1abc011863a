"""Checks of arguments, with messages that name them."""


def check_choice(name: str, value: object, choices: tuple[object, ...]) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}")


def check_count(name: str, value: object, least: int = 1, optional: bool = False) -> None:
    if optional and value is None:
        return
    if isinstance(value, bool) or not isinstance(value, int) or value < least:
        raise ValueError(f"{name} must be an integer of at least {least}, not {value!r}")


def check_text(value: object, optional: bool = False) -> None:
    if not (callable(value) or (isinstance(value, str) and value) or (optional and value is None)):
        raise ValueError(f"text must be a column name or a function, not {value!r}")
