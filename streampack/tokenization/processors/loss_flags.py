"""The ways in which datasets say that a row, a message, a call or a part of a text is not to be learnt."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from .marks import untrained

Message = dict[str, Any]

# Those of OpenAI, ms-swift, slime, LLaMA-Factory, Tinker and axolotl. False or 0 means "do not learn".
_LEARN = (
    *("weight", "loss", "loss_mask", "loss_scale", "loss_weight", "step_loss_mask"),
    *("train", "trainable", "training", "learn"),
)
_IGNORE = ("masked",)  # torchtune's, with the opposite sense
_VERDICTS = ("label", "kto_tag")  # False on an unwanted answer. Numbers under these names are classes.
_NESTED = ("metadata", "meta")
_DETAILS = ("train_detail", "training_detail")
FLAGS = frozenset((*_LEARN, *_IGNORE, *_VERDICTS, *_NESTED, "mask"))

_WORDS = {"true": True, "yes": True, "1": True, "1.0": True, "false": False, "no": False, "0": False, "0.0": False}
_RENAME = "Put a `weight` of 0 or 1 on each message, in a function that you pass as Source(text=...)"


class BadConversationError(Exception):
    """The row is no conversation that can be trained on. The message ends with the remedy, where there is one."""


def flag_of(fields: Any, is_strict: bool = False) -> bool | None:
    """Whether to learn this, or None if it does not say. Unless it is strict, a value such as 0.37 says nothing."""
    if not isinstance(fields, Mapping) or FLAGS.isdisjoint(fields):
        return None
    flags = [flag_of(fields.get(name)) for name in _NESTED]
    flags += [_truth(fields[name]) for name in _VERDICTS if str(fields.get(name)).lower() in ("true", "false")]
    for name in (*_LEARN, *_IGNORE):
        if (truth := _truth(value := fields.get(name))) is not None:
            flags.append(truth != (name in _IGNORE))
        elif is_strict and value is not None:
            raise BadConversationError(
                f"a message's `{name}` must be 0 or 1, since a turn is trained on or it is not. {_RENAME}"
            )
    if is_strict and _truth(fields.get("mask")) is not None:
        raise BadConversationError(
            f"a message has a `mask`, which means 'learn this' in some datasets and 'do not' in others. Remove it. "
            f"{_RENAME}"
        )
    return False if False in flags else True if True in flags else None


def _truth(value: Any) -> bool | None:
    """A CSV file has words for them."""
    return _WORDS.get(str(value).strip().lower()) if isinstance(value, str | int | float | np.generic) else None


def with_listed_flags(messages: list[Message], fields: Mapping[str, Any]) -> list[Message]:
    """A row may have a list, with a flag for each message or for each of the assistant's."""
    for name in (*_LEARN, *_IGNORE, "mask"):
        flags = fields.get(name)
        if isinstance(flags, str) and flags.startswith("["):
            flags = flags.strip("[]").replace(",", " ").split()
        if not isinstance(flags, list | tuple | np.ndarray) or "input_ids" in fields:  # then it is for the tokens
            continue
        places = [at for at, each in enumerate(messages) if len(flags) == len(messages) or each["role"] == "assistant"]
        if len(flags) != len(places):
            raise BadConversationError(
                f"`{name}` has {len(flags)} entries, so neither one for each message nor one for each answer. Return "
                "the row without it from a function that you pass as Source(text=...)"
            )
        for at, flag in zip(places, flags, strict=True):
            if flag_of({name: flag}, is_strict=True) is False:
                messages[at] = {**messages[at], "weight": 0}
    return messages


def read_flags(message: Message) -> tuple[Message, bool]:
    """The message with marks on its untrained texts, and whether any of it is to be learnt.

    The flag of a part comes before its message's. Where a call is in a template's text cannot be told, so one call that
    is not to be learnt takes its whole turn with it.
    """
    if len(message) == 2 and type(message.get("content")) is str:
        return message, True
    is_answer, calls = message["role"] == "assistant", message.get("tool_calls", ())
    if any(flag_of(each, is_strict=True) is False for call in calls for each in (call, call.get("function"))):
        return message, False
    default, content = flag_of(message, is_strict=is_answer) is not False, message.get("content")
    details = next((message[name] for name in _DETAILS if len(message.get(name, ()))), None)
    if details is not None and isinstance(content, str):
        parts = _parts_by_offsets(content, details)
    else:
        parts = content if isinstance(content, list) else [{"text": content}] if isinstance(content, str) else []
    flags = [default if (own := flag_of(part, is_strict=is_answer)) is None else own for part in parts]
    if all(flags) and default:
        return message, True
    if is_answer and not (any(flags) or (default and calls)):
        return message, False
    if calls and not default:
        return message, False
    parts = [part if flag else _hidden(part) for part, flag in zip(parts, flags, strict=True)]
    changes = {"content": "".join(part["text"] for part in parts) if isinstance(content, str) else parts}
    for name in ("reasoning_content", "thinking", "reasoning"):
        if isinstance(message.get(name), str) and not default:
            changes[name] = untrained(message[name])
    return ({**message, **changes} if parts else message), True


def _hidden(part: Any) -> Any:
    if not isinstance(part, Mapping):
        return part
    return {key: untrained(item) if key in ("text", "thinking") else item for key, item in part.items()}


def _parts_by_offsets(content: str, details: Any) -> list[dict[str, Any]]:
    """As axolotl reads them: a range includes its `end_offset`, and text in no range is not trained on."""
    parts, at = [], 0
    try:
        for detail in sorted(details, key=lambda detail: detail["begin_offset"]):
            start = max(at, detail["begin_offset"])
            end = max(start, detail["end_offset"] + 1)
            parts += [{"text": content[at:start], "train": False}, {**detail, "text": content[start:end]}]
            at = end
    except (TypeError, KeyError):
        raise BadConversationError("each range of `train_detail` needs a `begin_offset` and an `end_offset`") from None
    return [part for part in (*parts, {"text": content[at:], "train": False}) if part["text"]]
