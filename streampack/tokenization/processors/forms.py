"""Giving a conversation the form in which a chat template writes all of it.

Templates differ in whether they take a call's arguments as an object or as JSON, whether they take content as a list of
parts, and whether they need a `content` at all. Given another form, many write nonsense or nothing, and raise no error.
Some have no place at all for reasoning, for calls or for a role, and pass over those in silence.
"""

import json
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress
from functools import partial, reduce
from itertools import combinations, count
from typing import Any

from .conversations import REASONING_KEYS, Conversation, as_function, functions_of, parsed, with_arguments
from .loss_flags import BadConversationError, Message
from .marks import as_text, as_text_in_answer, replaced, with_stretches
from .templates import ANSWER, QUESTION, Rendering, Template

# What a template may leave out, and how a row can do without that.
DROPPABLE = {
    "reasoning": "write the reasoning where this template keeps it (between <think> and </think> at the start of the "
    "`content`, or in `reasoning_content`)",
    "answers": "give the text a message of its own",
    "calls": "give each call a message of its own with its result after it, or write the calls into the `content`",
    "messages": "give them a role that the template knows",
    "tools": "describe them in the system message",
    "documents": "put them into the user's message",
}

_GARBLED = "the chat template garbles a message's content or a call's arguments"
_STAND_IN = re.compile(rf"""(?:(["'])text\1: ?\1)?{QUESTION}(\d{{7}})""")
_TEXT_KEYS = ("text", "thinking")  # of a part
_TOOL = as_function({"name": ANSWER, "description": "", "parameters": {"type": "object", "properties": {}}})
_DOCUMENT = {"title": ANSWER, "text": ANSWER}
_RESULTS = ("tool", "ipython")

Change = Callable[[Conversation], Conversation]


class Writer:
    """Renders conversations whole. The `names` of control tokens in them are marked as text."""

    def __init__(self, template: Template, names: re.Pattern[str], may_drop: Collection[str]) -> None:
        self._template, self._names, self._may_drop = template, names, set(may_drop)
        self._writes: dict[str, bool] = {}  # whether the template uses a variable

    def write(self, conversation: Conversation, last: int, may_cut: bool) -> Rendering:
        """As it is, or else in the first other form that loses nothing.

        `last` is the place of the last answer that is trained on. `may_cut` allows a form that ends there.
        """
        faults, lossy = [], []
        for form in _forms(conversation, last if may_cut else None):
            try:
                rendering = self._template.render_with_tags(*self._marked(form))
                _check_arguments(rendering)
                if not (dropped := self._dropped(rendering, last)):
                    return rendering
                lossy.append((dropped, rendering))
            except BadConversationError as error:
                faults.append(error)
        if not lossy:
            raise faults[0]
        dropped, rendering = min(lossy, key=lambda pair: (len(pair[0].keys() - self._may_drop), len(pair[0])))
        if kinds := [kind for kind in DROPPABLE if kind in dropped and kind not in self._may_drop]:
            allowed = sorted({*kinds, *self._may_drop})
            raise BadConversationError(
                f"the chat template leaves out {', and '.join(dropped[kind] for kind in kinds)}. Pass "
                "Chat(template=...) a template that writes it all, such as one of TRL's for training. Or "
                f"{', and '.join(DROPPABLE[kind] for kind in kinds)}, in a function that you pass as Source(text=...). "
                f"To train without it, pass Chat(may_drop={allowed})"
            )
        return rendering

    def _marked(self, form: Conversation) -> tuple[list[Message], dict[str, Any]]:
        names = self._names
        messages = [
            message
            if len(message) == 2 and type(text := message.get("content")) is str and not names.search(text)
            else replaced(
                _without_seams(message, names), names, as_text_in_answer if message["role"] == "assistant" else as_text
            )
            for message in form.messages
        ]
        return messages, replaced(form.variables, names, as_text) if form.variables else {}

    def _dropped(self, rendering: Rendering, last: int) -> dict[str, str]:
        """Each kind of thing that the template left out, with a description."""
        messages, variables = rendering.messages, rendering.variables
        dropped = {
            name: f"the row's `{name}`"
            for name in ("tools", "documents")
            if variables.get(name) and not self._uses(name) and not _are_told(variables[name], messages[0])
        }
        if _is_plain_and_whole(rendering, last):
            return dropped
        # Render stand-ins for the texts, since a real text may be there by chance, or be rewritten.
        stand_ins = _StandIns(messages, last)
        try:
            text = self._template.render(stand_ins.messages, variables)
            found = {int(number): quote for quote, number in _STAND_IN.findall(text)}
            missing = {what for number, what in stand_ins.expected.items() if number not in found}
            for kind, description in sorted(missing):
                # It may be there in another guise. Then another stand-in would make a difference.
                altered = {at for at, what in stand_ins.expected.items() if what[1] == description and at not in found}
                if self._template.render(_StandIns(messages, last, altered).messages, variables) == text:
                    dropped[kind] = description
        except BadConversationError:  # it looks into the texts, so it does not pass over them
            return dropped
        # The list itself has been written. With a tool's result, templates do that on purpose, as JSON.
        if any(found.get(number) not in (None, "", quote) for number, quote in stand_ins.parts.items()):
            raise BadConversationError(_GARBLED)
        return dropped

    def _uses(self, name: str) -> bool:
        if name not in self._writes:
            question, given = [{"role": "user", "content": QUESTION}], {"tools": [_TOOL], "documents": [_DOCUMENT]}
            try:
                self._writes[name] = ANSWER in self._template.render(question, {name: given[name]})
            except BadConversationError:
                self._writes[name] = True
        return self._writes[name]


def _are_told(tools: list[Any], first: Message) -> bool:
    """Many datasets have their tools in the system prompt too."""
    names = (tool.get("function", tool).get("name") if isinstance(tool, Mapping) else None for tool in tools)
    return all(isinstance(name, str) and name in str(first.get("content")) for name in names)


def _is_plain_and_whole(rendering: Rendering, last: int) -> bool:
    """The quick test, for messages that are only strings: each lies in the text after the one before."""
    start, text = 0, rendering.text
    for at, message in enumerate(rendering.messages):
        content, role = message.get("content"), message["role"]
        if type(content) is not str or len(message) > 2 or role not in ("system", "user", "assistant"):
            return False
        if role != "assistant" or at == last:
            if (start := text.find(content := content.strip(), start)) < 0:
                return False
            start += len(content)
    return True


class _StandIns:
    """The messages with a number for each text. The numbers in `altered` get other digits.

    Templates drop the reasoning of earlier answers on purpose, so of those only the calls are `expected`.
    """

    def __init__(self, messages: list[Message], last: int, altered: Collection[int] = ()) -> None:
        self.expected: dict[int, tuple[str, str]] = {}  # the kind and the description of each
        self.parts: dict[int, str] = {}  # those in a list, each with the quote that may come before it
        self._numbers, self._altered = count(), altered
        self.messages = [self._message(message, at == last) for at, message in enumerate(messages)]

    def _new(self, what: tuple[str, str] | None, quote: str | None = None) -> str:
        number = next(self._numbers)
        self.expected |= {number: what} if what else {}
        self.parts |= {} if quote is None else {number: quote}
        return f"{QUESTION}{number:07}{'0' * (number in self._altered)}"

    def _message(self, message: Message, is_last: bool) -> Message:
        role, content = message["role"], message.get("content")
        thought = ("reasoning", "the reasoning of the last answer") if is_last else None
        said = ("answers", "text of the last answer") if is_last else None
        called = "calls", "a tool call"
        if role != "assistant":
            thought = said = "messages", f"messages with the role {role!r}"
        if isinstance(content, list):
            said = said or ("answers", "an answer whose content is a list")
            content = [self._part(part, thought, said, '"' * (role in _RESULTS)) for part in content]
        elif isinstance(content, Mapping):
            content = {"a": self._new(said)}
        elif isinstance(content, str):
            content = self._text(content, thought, said)
        message = {**message, "content": content} if "content" in message else dict(message)
        if role == "assistant" and str(message.get("reasoning_content", "")).strip():
            message |= dict.fromkeys(message.keys() & REASONING_KEYS, self._new(thought))
        # OLMo and Phi have these in a message, as strings.
        for name, kind in (("function_calls", "calls"), ("functions", "tools"), ("tools", "tools")):
            if isinstance(message.get(name), str) and message[name].strip():
                message[name] = self._new((kind, f"a message's `{name}`"))
        if message.get("tool_responses"):
            what = "messages", "a message's `tool_responses`"
            message["tool_responses"] = [{"name": "f", "response": self._new(what)} for _ in message["tool_responses"]]
        return with_arguments(
            message, lambda given: self._new(called) if isinstance(given, str) else {"a": self._new(called)}
        )

    def _part(self, part: Any, thought: tuple[str, str] | None, said: tuple[str, str] | None, quote: str) -> Any:
        if _has(part, "text"):
            return {**part, "text": self._text(part["text"], thought, said, quote)}
        if _has(part, "thinking"):
            return {**part, "thinking": self._text(part["thinking"], thought, thought)}
        # There is no place for a number in an image, so to alter such a part is to take it out.
        self.expected[number := next(self._numbers)] = "messages", "a part of a message that is not text"
        return {"type": "text", "text": ""} if number in self._altered else part

    def _text(
        self, text: str, thought: tuple[str, str] | None, said: tuple[str, str] | None, quote: str | None = None
    ) -> str:
        reasoning, tag, rest = text.rpartition("</think>")
        reasoning = with_stretches(reasoning, lambda _: self._new(thought))
        return reasoning + tag + with_stretches(rest, lambda _: self._new(said, quote))


def _has(part: Any, key: str) -> bool:
    return isinstance(part, Mapping) and isinstance(part.get(key), str)


def _without_seams(message: Message, names: re.Pattern[str]) -> Message:
    """Two parts may each hold half of a name, which the template would put together."""
    parts = message.get("content")
    texts = [part["text"] for part in parts if _has(part, "text")] if isinstance(parts, list) else []
    if len(texts) > 1 and len(names.findall("".join(texts))) > sum(len(names.findall(text)) for text in texts):
        return _parts_joined(message)
    return message


def _check_arguments(rendering: Rendering) -> None:
    """A template that expects an object encodes a string a second time, or puts it in a second pair of braces."""
    for function in (
        each for message in rendering.messages if "tool_calls" in message for each in functions_of(message)
    ):
        if isinstance(given := function.get("arguments"), str):
            twice = json.dumps(given, ensure_ascii=False)
            if twice in rendering.text or (given and f"{{{given}}}" in rendering.text):
                raise BadConversationError(_GARBLED)


def _forms(conversation: Conversation, last: int | None) -> Iterator[Conversation]:
    """With ever more of the changes that make a difference to it."""
    yield conversation
    possible: list[Change] = [*map(_for_each_message, _CHANGES), _with_functions_wrapped, partial(_up_to, last)]
    changes: list[Change] = []
    for change in possible:
        with suppress(BadConversationError):
            changes += [change] * (change(conversation) != conversation)
    for size in range(1, len(changes) + 1):
        for chosen in combinations(changes, size):
            yield reduce(lambda form, change: change(form), chosen, conversation)


def _for_each_message(change: Callable[[Message], Message]) -> Change:
    return lambda form: form._replace(messages=list(map(change, form.messages)))


def _object_arguments(message: Message) -> Message:
    def as_object(arguments: Any) -> Any:
        return parsed(arguments.strip() or "{}", dict, "arguments") if isinstance(arguments, str) else arguments

    return with_arguments(message, as_object)


def _json_arguments(message: Message) -> Message:
    return with_arguments(message, _as_json)


def _as_json(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)


def _some_content(message: Message) -> Message:
    """A string in place of no content, or of a tool's result that is an object."""
    content = message.get("content", "")
    return {**message, "content": _as_json(content) if isinstance(content, Mapping) else content}


def _parts_joined(message: Message) -> Message:
    if not isinstance(parts := message.get("content"), list):
        return message
    if not all(_has(part, "text") or _has(part, "thinking") for part in parts):
        raise BadConversationError("a message has a part that is not text")
    text, thought = ("".join(part[key] for part in parts if _has(part, key)) for key in _TEXT_KEYS)
    return {**message, "content": text, **(dict.fromkeys(REASONING_KEYS[:2], thought) if thought else {})}


_CHANGES = (_object_arguments, _json_arguments, _some_content, _parts_joined)


def _with_functions_wrapped(form: Conversation) -> Conversation:
    def wrapped(functions: list[Any]) -> list[Any]:
        return [as_function(each) if _has(each, "name") and "function" not in each else each for each in functions]

    messages = [
        each | {"tool_calls": wrapped(each["tool_calls"])} if "tool_calls" in each else each for each in form.messages
    ]
    tools = {"tools": wrapped(form.variables["tools"])} if "tools" in form.variables else {}
    return form._replace(messages=messages, variables=form.variables | tools)


def _up_to(last: int | None, form: Conversation) -> Conversation:
    """What follows the last target teaches nothing, but makes many templates drop that answer's reasoning."""
    return form if last is None else form._replace(messages=form.messages[: last + 1])
