"""Reading a conversation from a row, in the shapes in which datasets have them."""

import json
from collections.abc import Mapping
from typing import Any, NamedTuple

from ...formats.rows import Row

Message = dict[str, Any]

_COLUMNS = ("messages", "conversations", "conversation")
_VARIABLES = {"tools": list, "documents": list, "enable_thinking": bool}
_ROLES = {"system", "developer", "user", "assistant", "tool", "ipython"}
_SHARE_GPT_ROLES = {"human": "user", "gpt": "assistant", "observation": "tool", "function_response": "tool"}
_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")


class BadConversationError(Exception):
    """The row is no conversation that can be trained on. The message ends with the remedy, where there is one."""


class Conversation(NamedTuple):
    """What a chat template is given."""

    messages: list[Message]
    variables: dict[str, Any]  # such as `tools` and `enable_thinking`
    answers: int | None = None  # if only so many of the last assistant turns may be trained on


def conversation_of(row: Row) -> Conversation:
    value = _without_nulls(row.value) if row.is_from_table else row.value
    fields = value
    if not isinstance(value, Mapping):  # the messages alone, as `text=` may give them. The row still has their tools.
        whole = row.whole if isinstance(row.whole, Mapping) else {}
        fields = {name: whole[name] for name in (*_VARIABLES, "chat_template_kwargs", "system") if name in whole}
        fields = _without_nulls(fields) if row.is_from_table else fields
        fields["messages"] = value
    answers = None
    if column := next((name for name in _COLUMNS if fields.get(name) is not None), None):
        messages = _messages(fields[column])
    elif "prompt" in fields and "completion" in fields:
        prompt, completion = (
            _messages([{"role": role, "content": part}] if isinstance(part := fields[name], str) else part)
            for name, role in (("prompt", "user"), ("completion", "assistant"))
        )
        messages, answers = prompt + completion, sum(message["role"] == "assistant" for message in completion)
    else:
        present = ", ".join(repr(str(name)[:40]) for name in list(fields)[:30]) or "none"
        raise BadConversationError(
            f"the row has no `messages`, `conversations`, or `prompt` and `completion`; its columns are: {present}. "
            "Pass Source(text=...) the column with the messages"
        )
    if isinstance(system := fields.get("system"), str) and system and messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": system})
    variables = dict(parsed(fields.get("chat_template_kwargs") or {}, dict, "chat_template_kwargs"))
    for name, kind in _VARIABLES.items():
        if (given := fields.get(name)) is not None and not (isinstance(given, str) and not given):
            variables[name] = parsed(given, kind, name)
    if "tools" in variables:
        variables["tools"] = [
            parsed(each, dict, "tools") if isinstance(each, str) and each.lstrip().startswith("{") else each
            for each in variables["tools"]
        ]
    return Conversation(messages, variables, answers)


def with_arguments(message: Message, change: Any) -> Message:
    calls = []
    for call, function in zip(message.get("tool_calls") or (), functions_of(message), strict=True):
        function = {**function, "arguments": change(function.get("arguments", {}))}
        calls.append({**call, "function": function} if "function" in call else function)
    return {**message, "tool_calls": calls} if calls else message


def functions_of(message: Message) -> list[Any]:
    """The name and the arguments of each tool call."""
    return [call.get("function", call) for call in message.get("tool_calls") or ()]


def _messages(given: Any) -> list[Message]:
    messages = []
    for message in parsed(given, list, "messages"):
        if not isinstance(message, Mapping):
            raise BadConversationError(f"a message must have a `role` and a `content`, and one is {message!r:.60}")
        # As transformers does, since many templates would write "None".
        message = {key: value for key, value in message.items() if value is not None}
        if "role" not in message and "from" in message:
            message = {{"from": "role", "value": "content"}.get(key, key): value for key, value in message.items()}
        if message.get("role") == "function_call":
            message |= {"role": "assistant", "function_call": message.pop("content", None)}
        if (role := str(message.get("role"))) not in _ROLES:
            if role not in _SHARE_GPT_ROLES:
                raise BadConversationError(
                    f"a message has the role {role!r:.40}, which is none of {', '.join(sorted(_ROLES))}. Rename it in "
                    "a function, and pass that as Source(text=...)"
                )
            message["role"] = _SHARE_GPT_ROLES[role]
        if len(message) != 2 or type(message.get("content")) is not str:
            _complete(message)
        messages.append(message)
    if not messages:
        raise BadConversationError("the conversation has no messages")
    return messages


def _tool_calls(content: Any) -> list[Any]:
    """From `function_call`, which is a role in ShareGPT and a key in OpenAI's old format: one call, or a list."""
    is_one = isinstance(content, Mapping) or (isinstance(content, str) and content.lstrip().startswith("{"))
    calls = [parsed(content, dict, "function_call")] if is_one else parsed(content, list, "function_call")
    return [{"type": "function", "function": call} for call in calls]


def _complete(message: Message) -> None:
    if hasattr(message.get("content"), "tolist"):  # as pandas gives a list
        message["content"] = message["content"].tolist()
    if "function_call" in message and (calling := message.pop("function_call")) != "":
        message.setdefault("tool_calls", _tool_calls(calling))
    # An empty list is left out, since some templates write no content if the key is there.
    if calls := parsed(message.pop("tool_calls", []), list, "tool_calls"):
        message["tool_calls"] = calls
        if not all(isinstance(call, Mapping) and isinstance(call.get("function", call), Mapping) for call in calls):
            raise BadConversationError("each of `tool_calls` must be an object with a `function`")
    if (reasoning := next((message[key] for key in _REASONING_KEYS if key in message), None)) is not None:
        message.update({"thinking": reasoning, **message, "reasoning_content": reasoning})  # templates use either name
    elif "content" not in message and not message.get("tool_calls"):
        raise BadConversationError(f"a message of the role {message['role']!r} has no `content`")


def parsed(value: Any, kind: type, name: str) -> Any:
    """Tables cannot hold objects of many shapes, so these are often stored as strings of JSON."""
    if isinstance(value, str):
        try:
            value = json.loads(value.lower() if kind is bool else value)  # a CSV file says "False"
        except ValueError:
            value = None
    elif type(value) is not kind:
        value = value.tolist() if hasattr(value, "tolist") else list(value) if isinstance(value, tuple) else value
    if not isinstance(value, kind):
        raise BadConversationError(f"`{name}` must be a {kind.__name__}, or a string with one as JSON")
    return value


def _without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {
            key: item if type(item) is str else _without_nulls(item) for key, item in value.items() if item is not None
        }
    return list(map(_without_nulls, value)) if isinstance(value, list) else value
