"""Rendering a chat template, and finding the assistant's turns in what it writes."""

import re
from datetime import date
from os.path import commonprefix
from typing import Any, NamedTuple

from .._util.threads import cached
from ..errors import warn_once
from .conversations import BadConversationError, Message, with_arguments

NOT_FOUND = (
    "the assistant's turns cannot be found in what the chat template writes. Put {% generation %} and "
    "{% endgeneration %} around them in a copy of the template, and pass that as Chat(template=...)"
)

_STAND_IN, _QUESTION = "90817263544536271809", "80716253433526170898"  # digits, which no filter of a template alters
_EDGE = "\0\ue000\0"
_TAG = re.compile(r"\{%([-+]?)\s*(end)?generation\s*([-+]?)%\}")
_LONGEST_OPENING = 64  # of what a template writes between a turn's header and its content


class _Frame(NamedTuple):
    """What a template writes around an assistant's turn."""

    header: str  # with which the generation prompt begins; "" if there is none
    has_opening: bool  # whether that prompt goes on after the header, as with "<think>"
    closings: tuple[str, str]  # after the last turn and after an earlier one, up to and with the end-of-turn token


class Template:
    """A chat template, with the variables that a tokenizer gives it.

    If it has `{% generation %}` tags, they tell the turns. Otherwise the conversation is rendered a second time, with a
    stand-in for each assistant turn. The text between the stand-ins is the same in both, and the rest is the turns:

        real        user: Hi <end> assistant: <think>Hm</think>Hello <end> user: Bye <end> assistant: Bye <end>
        stand-ins   user: Hi <end> assistant: 9081...                <end> user: Bye <end> assistant: 9081... <end>

    So the cost is linear in the turns, and it does not matter what an answer repeats or how the template rewrites it.
    """

    def __init__(self, source: str, variables: dict[str, Any], special_tokens: list[str], today: str) -> None:
        self._source, self._is_tagged = source, bool(_TAG.search(source))
        self._variables = {
            "tools": None,
            "documents": None,
            **variables,
            "strftime_now": date.fromisoformat(today).strftime,
        }
        self._special = re.compile("|".join(map(re.escape, sorted(special_tokens, key=len, reverse=True))) or "(?!)")

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_compiled"}

    def check(self) -> None:
        """Raise unless the turns of a plain conversation are found."""
        text, edges = self.turns(_plain(["One?", "First.", "Two?", _QUESTION]), {})
        if not (self._is_tagged or _QUESTION in text[edges[-2] : edges[-1]]):
            raise BadConversationError(NOT_FOUND)
        if not self._frame.closings[0]:
            warn_once(
                "the chat template writes nothing after the assistant's last turn, so the model cannot learn to stop."
            )

    def render(self, messages: list[Message], variables: dict[str, Any], prompts: bool = False) -> str:
        return self._render(messages, variables, prompts).replace(_EDGE, "")

    def turns(self, messages: list[Message], variables: dict[str, Any]) -> tuple[str, list[int]]:
        """The text, and where each of the assistant's turns starts and ends."""
        text = self._render(messages, variables)
        if self._is_tagged:
            return self._by_tags(text)
        edges = self._by_stand_ins(text, messages, variables, keeps_calls=False)
        if not edges and self._frame.header and any(message.get("tool_calls") for message in messages):
            edges = self._by_stand_ins(text, messages, variables, keeps_calls=True)  # a tool's answer may need its call
        if not edges:
            raise BadConversationError(NOT_FOUND)
        return text, edges

    @cached
    def _compiled(self) -> Any:
        # transformers' own sandbox and filters. Its public way to them would take more time than tokenizing does.
        from transformers.utils.chat_template_utils import _compile_jinja_template

        def mark(tag: re.Match[str]) -> str:
            block = "endwith" if tag[2] else "with"
            return f"{{%{tag[1]} if true %}}{{{{ _edge }}}}{{% endif %}}{{% {block} {tag[3]}%}}"

        return _compile_jinja_template(_TAG.sub(mark, self._source))

    def _render(self, messages: list[Message], variables: dict[str, Any], prompts: bool = False) -> str:
        compiled = self._compiled
        given = {**compiled.globals, **self._variables, **variables, "messages": messages}
        given["add_generation_prompt"], given["_edge"] = prompts, _EDGE
        try:
            return "".join(compiled.root_render_func(compiled.new_context(given, shared=True)))
        except Exception as error:
            raise BadConversationError(f"the chat template raised {error!r}") from error

    def _by_tags(self, marked: str) -> tuple[str, list[int]]:
        *parts, last = marked.split(_EDGE)
        text, edges, end = "".join(parts) + last, [], 0
        for part in parts:
            edges.append(end := end + len(part))
        if not edges or len(edges) % 2:
            raise BadConversationError(NOT_FOUND)
        for at in range(1, len(edges), 2):  # some templates leave the end-of-turn token outside the tags
            edges[at] += len(self._closing_of(text, edges[at]))
        return text, edges

    def _by_stand_ins(
        self, text: str, messages: list[Message], variables: dict[str, Any], keeps_calls: bool
    ) -> list[int]:
        try:
            stand_ins = [_stand_in(m, keeps_calls) if m["role"] == "assistant" else m for m in messages]
            skeleton = self._render(stand_ins, variables)
        except BadConversationError:
            return []
        results = (message.get("content") for message in messages if message["role"] in ("tool", "ipython"))
        if any(isinstance(result, str) and result in text and result not in skeleton for result in results):
            return []  # they would be taken for a part of the turn
        first, *gaps = skeleton.split(_STAND_IN)
        reach = len(skeleton) if keeps_calls else _LONGEST_OPENING  # a stand-in then lies deep inside its turn
        before, opening = self._split_at_header(first, reach)
        if not gaps or not text.startswith(before):
            return []
        edges, at, forced = [], len(before), None
        for number, gap in enumerate(gaps, 1):
            if opening.isspace() and not self._frame.header and text.startswith(opening, at):
                at += len(opening)
            elif opening or self._frame.has_opening:
                forced = self._forced_opening(messages, variables) if forced is None else forced
                at += len(forced) * text.startswith(forced, at)
            closing = self._closing_of(gap, 0) or (self._until_special(gap) if keeps_calls else "")
            between, opening = (
                (gap[len(closing) :], "") if number == len(gaps) else self._split_at_header(gap[len(closing) :], reach)
            )
            end = len(text) - len(between) if number == len(gaps) else text.find(closing + between, at) + len(closing)
            if end < at or not text.startswith(between, end):
                end = text.find(between, at) if number < len(gaps) else -1  # a tool call may end with another token
            if end < at:
                return []
            edges += [at, end]
            at = end + len(between)
        return edges

    def _split_at_header(self, gap: str, reach: int = _LONGEST_OPENING) -> tuple[str, str]:
        """The text before a turn, up to its header's end; and the rest, which may be different in the real turn."""
        header = self._frame.header
        found = gap.rfind(header, -len(header) - reach) if header else -1
        end = len(gap.rstrip()) if found < 0 else found + len(header)
        return gap[:end], gap[end:]

    def _closing_of(self, text: str, at: int) -> str:
        return next((closing for closing in self._frame.closings if closing and text.startswith(closing, at)), "")

    def _until_special(self, text: str) -> str:
        return text[: found.end()] if (found := self._special.search(text)) else ""

    def _forced_opening(self, messages: list[Message], variables: dict[str, Any]) -> str:
        """What the generation prompt supplies after the header. The model never has to write that."""
        first = next(at for at, message in enumerate(messages) if message["role"] == "assistant")
        try:
            prompt = self._render(messages[:first], variables, prompts=True)
        except BadConversationError:
            return ""
        return self._split_at_header(prompt)[1]

    @cached
    def _frame(self) -> _Frame:
        def after_question(contents: list[str], prompts: bool = False) -> str:
            return self.render(_plain(contents), {}, prompts).partition(_QUESTION)[2]

        prompt, alone = after_question([_QUESTION], prompts=True), after_question([_QUESTION])
        before, *gaps = after_question([_QUESTION, _STAND_IN, _QUESTION, _STAND_IN]).split(_STAND_IN)
        shared = commonprefix([prompt, before])  # noqa: RUF071
        last = gaps[-1] if gaps else ""
        earlier = gaps[0].partition(_QUESTION)[0] if len(gaps) > 1 else last
        common = commonprefix([last, earlier])  # noqa: RUF071
        closing = self._until_special(last) or common.rstrip() or common
        # The next turn's header may begin with a special token too.
        found = self._special.search(earlier)
        is_own = found and self._special.match(last, found.start())
        earlier_closing = earlier[: found.end()] if found and is_own else common.rstrip() or common
        return _Frame(shared[len(commonprefix([shared, alone])) :], prompt != shared, (closing, earlier_closing))  # noqa: RUF071


def _plain(contents: list[str]) -> list[Message]:
    return [{"role": ("user", "assistant")[at % 2], "content": content} for at, content in enumerate(contents)]


def _stand_in(message: Message, keeps_calls: bool) -> Message:
    if keeps_calls and message.get("tool_calls"):
        last = {"role": "assistant", "content": "", "tool_calls": message["tool_calls"][-1:]}
        last = with_arguments(last, lambda arguments: _STAND_IN if isinstance(arguments, str) else {"a": _STAND_IN})
        return last | {"tool_calls": [*message["tool_calls"][:-1], *last["tool_calls"]]}
    is_in_parts = isinstance(message.get("content"), list)
    return {"role": "assistant", "content": [{"type": "text", "text": _STAND_IN}] if is_in_parts else _STAND_IN}
