"""What a chat template writes around a turn, learnt by giving it small conversations."""

import re
from collections.abc import Iterable
from contextlib import suppress
from os.path import commonprefix
from typing import NamedTuple

from ..._util.threads import cached
from .conversations import BadConversationError, Message
from .templates import Template

# Digits, which no filter of a template alters.
ANSWER, QUESTION, RESULT = "90817263544536271809", "80716253433526170898", "70615243322516079887"
_LONGEST_OPENING = 64  # of what a template writes between a turn's header and its content
_LONGEST_CALL_OPENING = 1024  # the same for a tool call's arguments


class Frame(NamedTuple):
    """What a template writes around an assistant's turn."""

    header: str  # with which the generation prompt begins; "" if there is none
    has_opening: bool  # whether that prompt goes on after the header, as with "<think>"
    closings: tuple[str, str]  # after the last turn and after an earlier one, up to and with the end-of-turn token


class Calls(NamedTuple):
    """What a template writes around tool calls."""

    header: str = ""  # with which a turn of calls begins; "" if its start cannot be told
    opening_tokens: frozenset[str] = frozenset()  # those between the header and a call's arguments
    closing: str = ""  # after the arguments of a turn's last call
    results_need_calls: bool = False  # whether a tool's result is left out, or refused, unless its call is there
    content_follows_results: bool = False  # whether a turn's own text comes only after the results of its calls


class Markup:
    """Tells a template's own text from that of the turns. `tokens` are the tokens that mark structure."""

    def __init__(self, template: Template, tokens: Iterable[str]) -> None:
        self._template = template
        self._token = re.compile("|".join(map(re.escape, sorted(tokens, key=len, reverse=True))) or "(?!)")

    def before_turn(self, gap: str) -> int:
        """Where a turn starts in the text that leads up to its content."""
        header = self.frame.header
        found = gap.rfind(header, -len(header) - _LONGEST_OPENING) if header else -1
        return len(gap.rstrip()) if found < 0 else found + len(header)

    def before_call(self, gap: str, follows_result: bool, calls: Calls | None = None) -> int:
        """Where a turn starts in the text that leads up to its call's arguments; -1 if that cannot be told.

        After a tool's result some templates write no header. The turn then starts after the result's last token.
        """
        calls, low = calls or self.calls, max(0, len(gap) - _LONGEST_CALL_OPENING)
        if not calls.header:
            return -1
        ends = [found.end() for found in self._token.finditer(gap, low) if found[0] not in calls.opening_tokens]
        if (found := gap.rfind(calls.header, low)) >= 0:
            ends.append(found + len(calls.header))
        elif not follows_result:  # the last token may be the one before the user's text
            return -1
        return max(ends, default=-1)

    def after_turn(self, text: str, at: int = 0) -> str:
        """What ends a turn whose content ends here. Without an end-of-turn token, the next role's token does."""
        last, earlier = self.frame.closings
        if not (last or earlier):
            return found[0] if (found := self._token.match(text, at)) else ""
        if last and text.startswith(last, at):
            return last
        return earlier if text.startswith(earlier, at) else ""

    def after_call(self, gap: str) -> str:
        """What ends a turn whose last call's arguments end where `gap` begins."""
        shared = _shared(gap[: len(self.calls.closing)], self.calls.closing)
        return shared[: max((found.end() for found in self._token.finditer(shared)), default=0)]

    def last_token(self, text: str) -> str:
        return "".join(self._token.findall(text)[-1:])

    @cached
    def frame(self) -> Frame:
        def after_question(contents: list[str], prompts: bool = False) -> str:
            return self._template.render(plain_conversation(contents), {}, prompts).partition(QUESTION)[2]

        prompt, alone = after_question([QUESTION], prompts=True), after_question([QUESTION])
        before, *gaps = after_question([QUESTION, ANSWER, QUESTION, ANSWER]).split(ANSWER)
        shared = _shared(prompt, before)
        last = gaps[-1] if gaps else ""
        earlier = gaps[0].partition(QUESTION)[0] if len(gaps) > 1 else last
        common, openers = _shared(last, earlier), self._token.findall(before)[1:]
        # A turn may end with several tokens, but the next turn's header may begin with one too.
        end = 0
        for found in self._token.finditer(common):
            if end and found[0] in openers:
                break
            end = found.end()
        closings = [common[:end] or common.rstrip() or common] * 2
        if not end and (own := self._token.search(last)):  # the last turn ends with a token of its own
            closings[0] = last[: own.end()]
            if other := self._token.match(earlier, own.start()):
                closings[1] = earlier[: other.end()]
        return Frame(shared[len(_shared(shared, alone)) :], prompt != shared, (closings[0], closings[1]))

    @cached
    def calls(self) -> Calls:
        for arguments in ({"a": ANSWER}, ANSWER):
            for count in (2, 1):  # some templates end a turn only after two calls, and some refuse two
                with suppress(BadConversationError):
                    return self._calls_with(arguments, count)
        return Calls()

    def _calls_with(self, arguments: object, count: int) -> Calls:
        def after_question(*messages: Message) -> str:
            return self._template.render([*plain_conversation([QUESTION]), *messages], {}).partition(QUESTION)[2]

        call = {"id": "123456789", "type": "function", "function": {"name": "f", "arguments": arguments}}
        calling = {"role": "assistant", "content": "", "tool_calls": [call] * count}
        result = {"role": "tool", "content": RESULT, "name": "f", "tool_call_id": call["id"]}
        answer = {"role": "assistant", "content": ANSWER}
        lead, *rest = after_question(calling).split(ANSWER)
        usual = after_question(answer).partition(ANSWER)[0]
        header = self.frame.header or usual[: self.before_turn(usual)]
        if not rest or header not in lead:
            header = ""
        tokens = self._token.findall(lead.rpartition(header)[2]) if header else ()
        calls = Calls(header, frozenset(tokens), rest[-1] if rest else "")
        with suppress(BadConversationError):
            _, written, after = after_question({**calling, "content": QUESTION}, result).partition(RESULT)
            calls = calls._replace(results_need_calls=bool(written), content_follows_results=QUESTION in after)
            if RESULT in after_question(answer, result):
                calls = calls._replace(results_need_calls=False)
        with suppress(BadConversationError):
            _, written, after = after_question(calling, result, calling).partition(RESULT)
            if written and self.before_call(after.partition(ANSWER)[0], True, calls) < 0:  # nothing ends the result
                calls = calls._replace(header="")
        return calls


def plain_conversation(contents: list[str]) -> list[Message]:
    return [{"role": ("user", "assistant")[at % 2], "content": content} for at, content in enumerate(contents)]


def _shared(one: str, other: str) -> str:
    return commonprefix([one, other])  # noqa: RUF071
