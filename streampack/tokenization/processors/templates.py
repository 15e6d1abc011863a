"""Rendering a chat template, and giving a conversation the form that it can write.

Templates differ in whether they take a call's arguments as an object or as JSON, whether they take content as a list of
parts, and whether they need a `content` at all. Given another form, many write nonsense or nothing, and raise no error.
"""

import json
import re
from collections.abc import Mapping
from datetime import date
from functools import reduce
from itertools import accumulate, combinations
from typing import Any

from ..._util.threads import cached
from ...errors import warn_once
from .conversations import BadConversationError, Message, functions_of, parsed, with_arguments

# Stand-ins for the texts of messages. They are digits, which no filter of a template alters.
ANSWER, QUESTION, RESULT = "90817263544536271809", "80716253433526170898", "70615243322516079887"
_EDGE = "\0\ue000\0"
_TAG = re.compile(r"\{%([-+]?)\s*(end)?generation\s*([-+]?)%\}")

_GARBLED = "the chat template garbles a message's content or a call's arguments"
_MARK = re.compile(rf"""(?:(["'])text\1: ?\1)?({QUESTION}|{ANSWER})(\d{{7}})""")


class Template:
    """A chat template, with the variables that a tokenizer gives it."""

    def __init__(self, source: str, variables: dict[str, Any], today: str) -> None:
        self.source, self.is_tagged = source, bool(_TAG.search(source))
        self._variables = {
            "tools": None,
            "documents": None,
            **variables,
            "strftime_now": date.fromisoformat(today).strftime,
        }

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_compiled"}

    def render(self, messages: list[Message], variables: dict[str, Any], prompts: bool = False) -> str:
        text = self._render(messages, variables, prompts)
        return text.replace(_EDGE, "") if self.is_tagged else text

    def render_with_tags(self, messages: list[Message], variables: dict[str, Any]) -> tuple[str, list[int]]:
        """The text, and where each `{% generation %}` block starts and ends in it."""
        parts = self._render(messages, variables).split(_EDGE)
        return "".join(parts), list(accumulate(map(len, parts[:-1])))

    @cached
    def _compiled(self) -> Any:
        # transformers' own sandbox and filters. Its public way to them would take more time than tokenizing does.
        from transformers.utils.chat_template_utils import _compile_jinja_template

        def mark(tag: re.Match[str]) -> str:
            block = "endwith" if tag[2] else "with"
            return f"{{%{tag[1]} if true %}}{{{{ _edge }}}}{{% endif %}}{{% {block} {tag[3]}%}}"

        return _compile_jinja_template(_TAG.sub(mark, self.source))

    def _render(self, messages: list[Message], variables: dict[str, Any], prompts: bool = False) -> str:
        try:
            compiled = self._compiled
            given = {**compiled.globals, **self._variables, **variables, "messages": messages}
            given["add_generation_prompt"], given["_edge"] = prompts, _EDGE
            return "".join(compiled.root_render_func(compiled.new_context(given, shared=True)))
        except Exception as error:
            raise BadConversationError(f"the chat template raised {error!r}") from error


def _with_object_arguments(messages: list[Message]) -> list[Message]:
    def as_object(arguments: Any) -> Any:
        return parsed(arguments.strip() or "{}", dict, "arguments") if isinstance(arguments, str) else arguments

    return [with_arguments(message, as_object) for message in messages]


def _with_json_arguments(messages: list[Message]) -> list[Message]:
    def as_json(arguments: Any) -> Any:
        return arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)

    return [with_arguments(message, as_json) for message in messages]


def _with_content(messages: list[Message]) -> list[Message]:
    return [{"content": "", **message} for message in messages]


def _with_parts_joined(messages: list[Message]) -> list[Message]:
    """With a string for each content that is a list of texts."""

    def joined(parts: list[Any]) -> str:
        if not all(map(_is_text, parts)):
            raise BadConversationError("a message has a part that is not text")
        return "".join(part["text"] for part in parts)

    return [
        {**each, "content": joined(each["content"])} if type(each.get("content")) is list else each for each in messages
    ]


_CHANGES = (_with_object_arguments, _with_json_arguments, _with_content, _with_parts_joined)
_FORMS = [form for count in range(len(_CHANGES)) for form in combinations(_CHANGES, count) if form[:2] != _CHANGES[:2]]


def form_for(template: Template, messages: list[Message], variables: dict[str, Any]) -> list[Message]:
    """The messages as they are, or else in the first other form that the template writes properly."""
    if all(map(_is_plain, messages[messages[0]["role"] == "system" :])) and type(messages[0].get("content")) is str:
        return messages
    faults = []
    for changes in _FORMS:
        try:
            form = reduce(lambda given, change: change(given), changes, messages)
            _check_arguments(form, template.render(form, variables))
            _check_written(template, form, variables)
            return form
        except BadConversationError as error:
            faults.append(error)
    raise faults[0]


def _is_plain(message: Message) -> bool:
    is_text = type(message.get("content")) is str and "tool_calls" not in message
    return is_text and message["role"] in ("user", "assistant")


def _check_arguments(messages: list[Message], text: str) -> None:
    """A template that expects an object encodes a string a second time, or puts it in a second pair of braces."""
    for function in (function for message in messages for function in functions_of(message)):
        if isinstance(given := function.get("arguments"), str):
            twice = json.dumps(given, ensure_ascii=False)
            if twice in text or (given and f"{{{given}}}" in text):
                raise BadConversationError(_GARBLED)


def _check_written(template: Template, messages: list[Message], variables: dict[str, Any]) -> None:
    """Render marks in place of the texts, since a real text may be there by chance, or be rewritten."""
    try:
        text = template.render([_marked(message, at) for at, message in enumerate(messages)], variables)
    except BadConversationError:  # it looks into the texts, so it does not pass over them
        return
    quotes = {(kind, int(at)): quote for quote, kind, at in _MARK.findall(text)}  # if the list itself is written
    for at, message in enumerate(messages):
        quote, content = quotes.get((QUESTION, at)), message.get("content")
        is_result = message["role"] in ("tool", "ipython")  # which templates write as JSON on purpose
        if type(content) is list and any(map(_is_text, content)) and quote not in ("", '"' * is_result):
            raise BadConversationError(_GARBLED)
    for at, message in enumerate(messages):
        if "tool_calls" in message and (ANSWER, at) not in quotes:
            warn_once("the chat template does not write tool calls, so the model learns those turns without them.")
        if message["role"] != "assistant" and _has_text(message) and (QUESTION, at) not in quotes:
            warn_once(
                f"the chat template leaves out messages with the role {message['role']!r}, so the model does not see "
                "them. Give them a role that it knows, in a function that you pass as Source(text=...)."
            )


def _marked(message: Message, at: int) -> Message:
    mark, call_mark, content = f"{QUESTION}{at:07}", f"{ANSWER}{at:07}", message.get("content")
    if type(content) is list:
        message = {**message, "content": [{**part, "text": mark} if _is_text(part) else part for part in content]}
    elif _has_text(message):
        message = {**message, "content": mark}
    return with_arguments(message, lambda arguments: call_mark if isinstance(arguments, str) else {"a": call_mark})


def _has_text(message: Message) -> bool:
    return isinstance(content := message.get("content"), str) and bool(content)


def _is_text(part: Any) -> bool:
    return isinstance(part, Mapping) and isinstance(part.get("text"), str)
