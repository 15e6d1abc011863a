"""Reading a conversation from a row, in the shapes in which datasets have them."""

import ast
import json
import math
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from ...formats.rows import Row
from .loss_flags import FLAGS, BadConversationError, Message, flag_of, with_listed_flags

REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")

_COLUMNS = ("messages", "conversations", "conversation")
_VAGUE_COLUMNS = ("chat", "dialog", "dialogue", "data")  # which count only in a row that has nothing clearer
_SYSTEM_COLUMNS = ("system", "system_prompt", "system_message")
_VARIABLES = {"tools": list, "documents": list, "enable_thinking": bool}
_BESIDE_MESSAGES = (*_VARIABLES, "functions", "chat_template_kwargs", "input_ids", *_SYSTEM_COLUMNS, *FLAGS)
# The columns of a question and of its answer. The first pair that a row has counts.
_PAIRS = (
    ("prompt", "completion"),
    *(
        (question, answer)
        for question in ("instruction", "prompt", "question", "query", "problem")
        for answer in ("output", "response", "solution", "generated_solution", "answer")
    ),
    ("input", "output"),
    ("inputs", "targets"),
    ("human", "assistant"),
    ("user", "assistant"),
)
_PLAIN_ROLES = ("user", "assistant", "system", "tool", "developer", "ipython")
_ROLES = {
    **{role: role for role in _PLAIN_ROLES},
    **dict.fromkeys(("human", "prompter"), "user"),
    **dict.fromkeys(("gpt", "chatgpt", "bing", "bard", "bot", "chatbot", "model", "ai"), "assistant"),
    **dict.fromkeys(("function", "function_response", "tool_response", "tool_result", "observation"), "tool"),
    "environment": "tool",
    "function_call": "assistant",
    "tool_call": "assistant",
}
# Glaive's datasets have a whole conversation in one string, and put a call's arguments between single quotes.
_SPEAKER = re.compile(r"(?:\A|\n)(USER|ASSISTANT|FUNCTION RESPONSE): ")
_QUOTED_ARGUMENTS = re.compile(r"""(\s*\{"name": "[^"]*", "arguments": )'(.*)'\s*\}\s*""", re.DOTALL)


class Conversation(NamedTuple):
    """What a chat template is given."""

    messages: list[Message]
    variables: dict[str, Any]  # such as `tools` and `enable_thinking`
    answers: int | None = None  # if only so many of the last assistant turns may be trained on


def conversation_of(row: Row) -> Conversation | None:
    """None if the row says that it is not to be learnt, or if its answer is empty."""
    fields = _without_nulls(row.value) if row.is_from_table else row.value
    if not isinstance(fields, Mapping):  # the messages alone, as `text=` may give them. The row still has their tools.
        whole = row.whole if isinstance(row.whole, Mapping) else {}
        beside = {name: whole[name] for name in _BESIDE_MESSAGES if name in whole}
        fields = {**(_without_nulls(beside) if row.is_from_table else beside), "messages": fields}
    elif "messages" not in fields:  # a spreadsheet may say "Instruction", and pandas has NaN for an empty cell
        fields = {str(name).strip().lower(): each for name, each in fields.items() if not _is_nan(each)}
    if flag_of(fields) is False:
        return None
    messages, answers = _messages_of(fields)
    if answers and messages[-1] == {"role": "assistant", "content": ""}:
        return None
    if not FLAGS.isdisjoint(fields):
        messages = with_listed_flags(messages, fields)
        if isinstance(masked := fields.get("mask"), str):  # NeMo names the role that is not trained on
            messages = [each | {"weight": 0} if each["role"] == masked.lower() else each for each in messages]
    if any("joins" in message for message in messages):
        messages = _with_calls_joined(messages)
    if (system := _first_text(fields, _SYSTEM_COLUMNS)) and messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": system.removeprefix("SYSTEM: " * ("chat" in fields))})
    return Conversation(messages, _variables(fields), answers)


def _messages_of(fields: Mapping[str, Any]) -> tuple[list[Message], int | None]:
    """With the number of answers to train on, where the earlier ones only belong to the prompt."""
    column = next((name for name in _COLUMNS if fields.get(name) is not None), None)
    if column is None and (pair := _pair(fields)):
        prompt, completion = map(_messages, pair)
        history = _messages(past) if (past := _history(fields)) else []
        answers = sum(message["role"] == "assistant" for message in history * (len(prompt) == 1) + completion)
        return history + prompt + completion, answers
    if column is None and "query" in fields and "answers" in fields and "tools" in fields:  # xLAM
        return _messages(_turns(fields["query"], "user") + _turns(fields["answers"], "function_call")), None
    column = column or next((name for name in _VAGUE_COLUMNS if isinstance(fields.get(name), list | str)), None)
    given = fields[column] if column else None
    if isinstance(given, str) and _SPEAKER.match(given):
        return _messages(list(_transcript(given))), None
    if column != "messages" and isinstance(given, list) and all(isinstance(each, str) for each in given):
        return _messages(_in_turn(given)), None  # LIMA and UltraChat
    if column is None:
        present = ", ".join(repr(str(name)[:40]) for name in list(fields)[:30]) or "none"
        raise BadConversationError(
            "the row has no `messages` or `conversations`, and no pair such as `prompt` and `completion` or "
            f"`instruction` and `output`; its columns are: {present}. Pass Source(text=...) the column with the "
            "messages, or a function that makes them"
        )
    return _messages(given), None


def _pair(fields: Mapping[str, Any]) -> tuple[Any, Any] | None:
    """The messages of a row's prompt, and those of its answer."""
    names = next((pair for pair in _PAIRS if all(fields.get(name) is not None for name in pair)), None)
    if names is None:
        return None
    prompt, answer = (fields[name] for name in names)
    if names != _PAIRS[0] and isinstance(prompt, str):
        if "choices" in fields or "options" in fields:
            raise BadConversationError(
                "the question's choices lie in a column of their own. Write them into the `prompt`, and the answer "
                "into the `completion`, in a function that you pass as Source(text=...)"
            )
        rest = (fields.get(name) for name in ("context", "input", "question") if name != names[0])
        prompt = "\n\n".join(dict.fromkeys(text for text in (prompt, *rest) if isinstance(text, str) and text.strip()))
        reasoning = _first_text(fields, (*REASONING_KEYS, "complex_cot"))
        if isinstance(answer, str) and reasoning not in ("", "on", "off"):  # Nemotron's column is a switch
            answer = [{"role": "assistant", "content": answer, "reasoning_content": reasoning}]
    return _turns(prompt, "user"), _turns(str(answer) if type(answer) in (int, float) else answer, "assistant")


def _is_nan(value: Any) -> bool:
    return isinstance(value, float) and math.isnan(value)


def _turns(given: Any, role: str) -> Any:
    return [{"role": role, "content": given}] if isinstance(given, str) or role == "function_call" else given


def _in_turn(texts: Any) -> list[Message]:
    return [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(texts)]


def _history(fields: Mapping[str, Any]) -> list[Any]:
    """The earlier rounds beside Alpaca's columns: pairs of texts, or messages."""
    if (history := fields.get("history")) is None or (isinstance(history, str) and not history):
        return []
    rounds = parsed(history, list, "history")
    return [turn for each in rounds for turn in ([each] if isinstance(each, Mapping | str) else _in_turn(each))]


def _transcript(text: str) -> Iterator[Message]:
    _, *pieces = _SPEAKER.split(text)
    for speaker, said in zip(pieces[::2], pieces[1::2], strict=True):
        content = said.strip().removesuffix("<|endoftext|>").rstrip()
        if speaker == "ASSISTANT" and content.startswith("<functioncall>"):
            yield {"role": "tool_call", "content": content.removeprefix("<functioncall>")}
        else:
            yield {"role": speaker, "content": content}


def _first_text(fields: Mapping[str, Any], names: tuple[str, ...]) -> str:
    return next((text for name in names if isinstance(text := fields.get(name), str) and text), "")


def _variables(fields: Mapping[str, Any]) -> dict[str, Any]:
    variables = dict(parsed(fields.get("chat_template_kwargs") or {}, dict, "chat_template_kwargs"))
    for name, kind in _VARIABLES.items():
        given = fields.get(name, fields.get("functions") if name == "tools" else None)
        if given is not None and not (isinstance(given, str) and not given):
            variables[name] = parsed(given, kind, name)
    if "tools" in variables:
        variables["tools"] = [
            parsed(each, dict, "tools") if isinstance(each, str) and each.lstrip().startswith("{") else each
            for each in variables["tools"] or ()
        ]
    return variables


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
        if len(message) == 2 and type(message.get("content")) is str and message.get("role") in _PLAIN_ROLES:
            messages.append(message)
        elif "role" not in message and "from" not in message and (pair := _pair(message)):  # a round, as in XTuner
            system = _turns(text, "system") if (text := _first_text(message, _SYSTEM_COLUMNS)) else []
            flags = {key: value for key, value in message.items() if key in FLAGS}
            messages += [*system, *_messages(pair[0]), *(each | flags for each in _messages(pair[1]))]
        else:
            messages += _standard(message)
    if not messages:
        raise BadConversationError("the conversation has no messages")
    return messages


def _standard(message: Message) -> list[Message]:
    """With the roles and keys that templates know. Results that lie among its parts become messages before it."""
    names = {"from": "role", "value": "content"} if "role" not in message else {"text": "content", "value": "content"}
    message = {names[key] if key in names and names[key] not in message else key: item for key, item in message.items()}
    if (role := re.sub("[- ]", "_", str(message.get("role")).lower())) not in _ROLES:
        raise BadConversationError(
            f"a message has the role {message.get('role')!r:.40}, which is none of system, user, assistant and tool. "
            "Rename it in a function, and pass that as Source(text=...)"
        )
    message["role"] = _ROLES[role]
    if role.endswith("_call") and "tool_calls" not in message:
        message["function_call"] = message.pop("content", None)
        message |= {"joins": True} if role == "tool_call" else {}
    if hasattr(message.get("content"), "tolist"):  # as pandas gives a list
        message["content"] = message["content"].tolist()
    calls = parsed(message.pop("tool_calls", None) or [], list, "tool_calls")
    if "function_call" in message and (calling := message.pop("function_call")) != "":
        calls = calls or _tool_calls(calling)
    results: list[Message] = []
    if isinstance(parts := message.get("content"), list):
        message["content"], more, results = _sorted_parts(parts)
        calls = [*calls, *more]
    if calls:  # an empty list is left out, since some templates write no content if the key is there
        message["tool_calls"] = calls
        if not all(isinstance(call, Mapping) and isinstance(call.get("function", call), Mapping) for call in calls):
            raise BadConversationError("each of `tool_calls` must be an object with a `function`")
    if thoughts := [message[key] for key in REASONING_KEYS if key in message]:  # templates use either name
        reasoning = next(filter(None, thoughts), thoughts[0])
        if not isinstance(reasoning, str):
            raise BadConversationError("a message's reasoning must be a string. Put its parts into the `content`")
        message |= {"thinking": reasoning, "reasoning_content": reasoning}
    elif "content" not in message and not (calls or "function_calls" in message):
        raise BadConversationError(f"a message of the role {message['role']!r} has no `content`")
    return results if results and not message["content"] else [*results, message]


def _sorted_parts(parts: list[Any]) -> tuple[Any, list[Any], list[Message]]:
    """The content, the calls and the results. Anthropic's format has all three as parts."""
    content, calls, results = [], [], []
    for part in parts:
        kind = part.get("type") if isinstance(part, Mapping) else None
        flags = {key: part[key] for key in FLAGS if key in part} if kind else {}
        if kind == "tool_use":
            function = {"name": part.get("name"), "arguments": part.get("input", {})}
            calls.append({"id": part.get("id"), "type": "function", "function": function, **flags})
        elif kind == "tool_result":
            result = {"content": part.get("content", ""), "tool_call_id": part.get("tool_use_id")}
            results.append({"role": "tool", **result, **flags})
        elif kind == "text" and "text" not in part:  # axolotl and torchtune have these names for it
            content.append({**part, "text": part.get("value", part.get("content"))})
        else:
            content.append({"type": "text", "text": part} if isinstance(part, str) else part)
    return content or "", calls, results


def _tool_calls(content: Any) -> list[Any]:
    """From `function_call`, which is a role in ShareGPT and a key in OpenAI's old format: one call, or a list."""
    if isinstance(content, str) and (quoted := _QUOTED_ARGUMENTS.fullmatch(content)):
        content = quoted[1] + quoted[2].replace("\\'", "'") + "}"
    is_one = isinstance(content, Mapping) or (isinstance(content, str) and content.lstrip().startswith("{"))
    calls = [parsed(content, dict, "function_call")] if is_one else parsed(content, list, "function_call")
    return [each if isinstance(each, Mapping) and "function" in each else as_function(each) for each in calls]


def as_function(function: Any) -> dict[str, Any]:
    """A call or a tool, in the wrapping that most templates expect."""
    id = {"id": function["id"]} if isinstance(function, Mapping) and "id" in function else {}
    return {"type": "function", "function": function, **id}


def _with_calls_joined(messages: list[Message]) -> list[Message]:
    """ms-swift's role `tool_call` gives each call a message, though it belongs to the assistant's turn before it."""
    joined: list[Message] = []
    for message in messages:
        last = joined[-1] if message.pop("joins", False) and joined else {}
        if last.get("role") == "assistant" and (flag_of(last) is False) == (flag_of(message) is False):
            last["tool_calls"] = [*last.get("tool_calls", ()), *message.get("tool_calls", ())]
        else:
            joined.append(message)
    return joined


def parsed(value: Any, kind: type, name: str) -> Any:
    """Tables cannot hold objects of many shapes, so these are often stored as strings of JSON, or of Python."""
    if isinstance(value, str):
        try:
            value = json.loads(value.lower() if kind is bool else value)  # a CSV file says "False"
        except ValueError:
            with suppress(ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
                value = ast.literal_eval(value.strip())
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
