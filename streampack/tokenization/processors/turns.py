"""Finding the assistant's turns in what a chat template writes."""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Collection, Iterable
from contextlib import suppress
from os.path import commonprefix
from typing import Any, NamedTuple

from ..._util.threads import cached
from .conversations import with_arguments
from .loss_flags import BadConversationError, Message
from .marks import THINK_TAG
from .templates import ANSWER, QUESTION, RESULT, Rendering, Template

NOT_FOUND = (
    "the assistant's turns cannot be found in what the chat template writes. Put {% generation %} and "
    "{% endgeneration %} around them in a copy of the template, and pass that as Chat(template=...)"
)

# A stand-in says whether it stands for content or for a call's arguments, and in which of the assistant's turns.
_CONTENT, _CALL = "0", "1"
_STAND_IN = re.compile(rf"{ANSWER}([01]\d{{7}})")
_EMPTY_THOUGHT = re.compile(r"\s*(<think>\s*)?</think>")
_THOUGHT, _SPACES = re.compile(r"\s*</?think>"), re.compile(r"\s*")

Turns = list[set[int]]  # for each part of the text: the turns in it. A template may join neighbouring ones.

_QUESTION = {"role": "user", "content": QUESTION}
_RESULT = {"role": "tool", "content": RESULT, "name": "f", "tool_call_id": "123456789"}
_RESULTS = ("tool", "ipython")
_LONGEST_OPENING = 64  # of what a template writes between a turn's header and its content
_LONGEST_CALL_OPENING = 1024  # the same for a tool call's arguments


class TurnFinder:
    """Renders a conversation, and says which parts of the text are the assistant's.

    If the template has `{% generation %}` tags, they tell. Otherwise the conversation is rendered a second time, with a
    stand-in for each assistant turn. The text between the stand-ins is the same in both, and the rest is the turns:

        real        user: Hi <end> assistant: <think>Hm</think>Hello <end> user: Bye <end> assistant: Bye <end>
        stand-ins   user: Hi <end> assistant: 9081...                <end> user: Bye <end> assistant: 9081... <end>

    So the cost is linear in the turns, and it does not matter what an answer repeats or how the template rewrites it.
    """

    def __init__(self, template: Template, tokens: Collection[str], eos: str | None) -> None:
        self.template, self._markup, self._eos = template, Markup(template, tokens), eos
        self._may_think = "think" in template.source

    @property
    def lacks_stop(self) -> bool:
        """Whether the template writes nothing that would end the last turn, or the earlier ones."""
        return not all(map(str.strip, self._markup.frame.closings))

    def check(self) -> None:
        """Raise unless the turns of a plain conversation are found."""
        one, other = (
            self.template.render_with_tags(plain_conversation(["One?", "First.", "Two?", last]), {})
            for last in (QUESTION, "Second.")
        )
        text, edges = self.find(one)
        if not (one.text != other.text if self.template.is_tagged else QUESTION in text[edges[-2] : edges[-1]]):
            raise BadConversationError(NOT_FOUND)

    def find(self, rendering: Rendering, wanted: set[int] | None = None) -> tuple[str, list[int]]:
        """The text, and where each trained part starts and ends. `wanted` counts the assistant's turns from 0."""
        messages, variables, text, edges = rendering
        if self.template.is_tagged:
            edges = self._by_tags(text, edges)
            turns = [] if wanted is None else self._turns_of_tags(text, edges, messages, variables)
        else:
            edges, turns = self._by_stand_ins(text, messages, variables)
        if not edges:
            raise BadConversationError(NOT_FOUND)
        self._leave_out_prompts(rendering, edges)
        if self.lacks_stop:
            text, edges = self._with_stops(text, edges, messages[-1])
        if wanted is not None:
            if any(own & wanted and own - wanted for own in turns):
                raise BadConversationError(
                    "the chat template joins two of the assistant's messages into one text, so either both must be "
                    "trained on, or neither. Give them the same `weight`, and do not pass train='last'"
                )
            edges = [edge for at, own in enumerate(turns) if own <= wanted for edge in edges[2 * at : 2 * at + 2]]
        if wanted != set() and edges[::2] == edges[1::2]:
            raise BadConversationError(NOT_FOUND)
        return text, edges

    def _by_tags(self, text: str, tags: list[int]) -> list[int]:
        edges = [] if len(tags) % 2 else list(tags)
        for at in range(1, len(edges), 2):  # some templates leave the end-of-turn token outside the tags
            edges[at] += len(self._markup.after_turn(text, edges[at]))
        return edges

    def _leave_out_prompts(self, rendering: Rendering, edges: list[int]) -> None:
        """Start each turn after what the generation prompt supplies. The model never has to write that."""
        text, frame, openings = rendering.text, self._markup.frame, dict[bool, str]()
        header, has_results = frame.header, any(message["role"] in _RESULTS for message in rendering.messages)
        # The prompt takes another rendering, so it is only asked for where it may hold more than the header.
        may_open = frame.has_opening or bool(rendering.variables.keys() - {"tools", "documents"})
        if not (may_open or self._may_think or self.template.is_tagged):
            return
        for at in range(0, len(edges), 2):
            start = edges[at]
            if at and start <= edges[at - 1] and self.template.is_tagged:  # a turn may have several pairs of tags
                continue
            found = text.find(header, max(0, start - len(header)), start + len(header))
            if follows_header := found >= 0:
                start = found + len(header) if header else start
            if (may_open or _THOUGHT.match(text, start)) if follows_header else has_results:
                if follows_header not in openings:
                    openings[follows_header] = self._opening(rendering, follows_header)
                start += self._markup.supplied(text, start, openings[follows_header], is_exact=not follows_header)
            edges[at] = min(start, edges[at + 1])

    def _opening(self, rendering: Rendering, has_header: bool) -> str:
        """What the generation prompt holds after the header; or after a tool's result, where it may have none."""
        messages, variables = rendering.messages, rendering.variables
        answers = [at for at, message in enumerate(messages) if message["role"] == "assistant"]
        first = next((at for at in answers if has_header or messages[at - 1]["role"] in _RESULTS), 0)
        try:
            prompt = self.template.render(messages[:first], variables, prompts=True)
            if has_header:
                return prompt[self._markup.before_turn(prompt) :]
            return prompt[len(_shared(prompt, self.template.render(messages[:first], variables))) :]
        except BadConversationError:
            return ""

    def _with_stops(self, text: str, edges: list[int], last: Message) -> tuple[str, list[int]]:
        """Where the next role's token ends a turn, the last turn gets that too. Otherwise each turn gets an EOS."""
        if self._markup.successors[0]:
            if last["role"] == "assistant" and not (self._markup.frame.closings[0] + text[edges[-1] :]).strip():
                text += self._markup.successors["tool_calls" in last]
                edges[-1] = len(text)
            return text, edges
        if not self._eos:
            raise BadConversationError(
                "the chat template ends an answer with no token, and the tokenizer has no EOS, so the model could not "
                "learn to stop. End each answer with a token in a copy of the template, and pass Chat(template=...)"
            )
        pieces, moved, start, added = [], [], 0, 0
        for first, end, following in zip(edges[::2], edges[1::2], [*edges[2::2], -1], strict=True):
            stop = "" if end == following or text.endswith(self._eos, first, end) else self._eos
            end = first + len(text[first:end].rstrip()) if stop else end
            pieces += [text[start:end], stop]
            moved += [first + added, end + added + len(stop)]
            start, added = end, added + len(stop)
        return "".join(pieces) + text[start:], moved

    def _turns_of_tags(self, text: str, edges: list[int], messages: list[Message], variables: dict[str, Any]) -> Turns:
        """The turns of each tagged part. A template may tag one turn in several places."""
        found, turns = self._by_stand_ins(text, messages, variables)
        if found:
            starts, ends = found[::2], found[1::2]
            lasts = [max(0, bisect_left(starts, end) - 1) for end in edges[1::2]]
            return [
                turns[last].union(*turns[bisect_right(ends, start) : last])
                for start, last in zip(edges[::2], lasts, strict=True)
            ]
        count = sum(message["role"] == "assistant" for message in messages)
        if 2 * count != len(edges):
            raise BadConversationError(
                "the chat template's {% generation %} tags do not tell which turn is which, so all turns must be "
                "trained on. Or give each turn exactly one pair of tags, and pass that template as Chat(template=...)"
            )
        return [{turn} for turn in range(count)]

    def _by_stand_ins(self, text: str, messages: list[Message], variables: dict[str, Any]) -> tuple[list[int], Turns]:
        """The edges of the parts, and the turns of each. Both are empty if the parts cannot be found."""
        ways = [False]
        if any("tool_calls" in message for message in messages):
            # A result that went missing with its call would be taken for a part of the turn.
            needs_calls = self._markup.calls.results_need_calls or any(map(self._holds_results, messages))
            ways = [True] if needs_calls else [False, True]
        for keeps_calls in ways:
            stand_ins, count = list(messages), 0
            for at, message in enumerate(messages):
                if message["role"] == "assistant":
                    stand_ins[at], count = self._stand_in(message, count, keeps_calls), count + 1
            try:
                gaps, labels = _parts(self.template.render(stand_ins, variables))
            except BadConversationError:
                continue
            turns = [{int(label[1:]) for label in own} for own in labels]
            if len(set().union(*turns)) == count and (edges := self._align(text, gaps, labels, messages)):
                return edges, turns
        return [], []

    def _holds_results(self, message: Message) -> bool:
        return "tool_responses" in message and "tool_responses" in self.template.source

    def _stand_in(self, message: Message, turn: int, keeps_calls: bool) -> Message:
        content: Any = f"{ANSWER}{_CONTENT}{turn:07}"
        if isinstance(message.get("content"), list):
            content = [{"type": "text", "text": content}]
        if not (keeps_calls and message.get("tool_calls")):
            return {"role": "assistant", "content": content}
        kept: Message = {key: message[key] for key in ("role", "tool_calls", "tool_responses") if key in message}
        follows_results = self._markup.calls.content_follows_results or self._holds_results(message)
        kept["content"] = content if message.get("content") and follows_results else ""
        mark = f"{ANSWER}{_CALL}{turn:07}"
        return with_arguments(kept, lambda arguments: mark if isinstance(arguments, str) else {"a": mark})

    def _align(self, text: str, gaps: list[str], labels: list[list[str]], messages: list[Message]) -> list[int]:
        """Find in the real text the gaps that lie around the stand-ins."""
        markup, frame = self._markup, self._markup.frame
        edges: list[int] = []
        at = 0
        roles_before = [messages[at - 1]["role"] for at, each in enumerate(messages) if each["role"] == "assistant"]
        for number, gap in enumerate(gaps):
            is_last, closing, skipped = number == len(labels), "", 0
            if number and labels[number - 1][-1][0] == _CALL:
                # The rest of it closes the stand-in's arguments, and real ones may be of another type.
                closing, skipped = markup.last_token(whole := markup.after_call(gap)), len(whole)
            elif number:
                skipped = len(closing := markup.after_turn(gap))
            if is_last:
                start = len(gap)
            elif (label := labels[number][0])[0] == _CALL:
                follows_result = roles_before[int(label[1:])] in (*_RESULTS, "assistant")
                if (start := markup.before_call(gap, follows_result)) < skipped:
                    return []
            else:
                start = max(skipped, markup.before_turn(gap))
            between, opening = gap[skipped:start], gap[start:]
            if is_last or not number:
                end = len(text) - len(between) if number else 0
            elif (end := text.find(closing + between, at)) >= 0:
                end += len(closing)
            else:  # a tool call may end with another token than its stand-in does
                end = text.find(between, at) if between else -1
            if end < at or not text.startswith(between, end):
                return []
            edges += [at, end] if number else []
            at = end + len(between)
            if opening.isspace() and not frame.header and text.startswith(opening, at):
                at += len(opening)
        return edges


def _parts(text: str) -> tuple[list[str], list[list[str]]]:
    """The gaps around the stand-ins, and the labels of those between each two gaps.

    The calls of one turn are one part. So are turns that only space separates, since their real edge cannot be told.
    """
    first, *rest = _STAND_IN.split(text)
    gaps, labels = [first], list[list[str]]()
    for label, gap in zip(rest[::2], rest[1::2], strict=True):
        if labels and ((label == labels[-1][-1] and label[0] == _CALL) or not gaps[-1].strip()):
            labels[-1].append(label)
            gaps[-1] = gap
        else:
            labels.append([label])
            gaps.append(gap)
    return gaps, labels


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
    """What a template writes around a turn, learnt by giving it small conversations. `tokens` mark structure."""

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
        closing = next((each for each in (last, earlier) if each and text.startswith(each, at)), "")
        if closing.strip() or (last.strip() and earlier.strip()):
            return closing
        spaces = _SPACES.match(text, at)
        found = self._token.match(text, spaces.end() if spaces else at)
        return text[at : found.end()] if found else closing

    def after_call(self, gap: str) -> str:
        """What ends a turn whose last call's arguments end where `gap` begins."""
        shared = _shared(gap[: len(self.calls.closing)], self.calls.closing)
        return shared[: max((found.end() for found in self._token.finditer(shared)), default=0)]

    def supplied(self, text: str, at: int, opening: str, is_exact: bool) -> int:
        """How much of a turn that starts here comes from a prompt, which ends with this opening.

        If the turn begins another way, as with an empty thought, then so does the prompt of another mode.
        """
        if text.startswith(opening, at):
            return len(opening)
        if is_exact:
            return 0
        if empty := _EMPTY_THOUGHT.match(text, at):
            return len(empty[0])
        shared = _shared(text[at : at + len(opening)], opening)
        return max((found.end() for names in (self._token, THINK_TAG) for found in names.finditer(shared)), default=0)

    @cached
    def successors(self) -> tuple[str, str]:
        """The token that ends an answer when the user goes on, and the one that ends a call before its result."""

        def successor(turn: Message, following: Message) -> str:
            try:
                texts = [self._template.render([_QUESTION, turn, *rest], {}) for rest in ([], [following])]
            except BadConversationError:
                return ""
            end, more = (text.partition(ANSWER)[2] for text in texts)
            token = self._token.match(more.removeprefix(end.rstrip()).lstrip())
            return token[0] if token else ""

        usual = successor({"role": "assistant", "content": ANSWER}, _QUESTION)
        calling = {"role": "assistant", "content": "", "tool_calls": [_call({"a": ANSWER})]}
        return usual, successor(calling, _RESULT) or usual

    def last_token(self, text: str) -> str:
        return "".join(self._token.findall(text)[-1:])

    @cached
    def frame(self) -> Frame:
        def after_question(contents: list[str], prompts: bool = False) -> str:
            return self._template.render(plain_conversation(contents), {}, prompts).partition(QUESTION)[2]

        prompt, alone = after_question([QUESTION], prompts=True), after_question([QUESTION])
        before, *gaps = after_question([QUESTION, ANSWER, QUESTION, ANSWER]).split(ANSWER)
        shared = _shared(THINK_TAG.split(prompt)[0], before)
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
            return self._template.render([_QUESTION, *messages], {}).partition(QUESTION)[2]

        calling = {"role": "assistant", "content": "", "tool_calls": [_call(arguments)] * count}
        answer = {"role": "assistant", "content": ANSWER}
        lead, *rest = after_question(calling).split(ANSWER)
        usual = after_question(answer).partition(ANSWER)[0]
        header = self.frame.header or usual[: self.before_turn(usual)]
        if not rest or header not in lead:
            header = ""
        tokens = self._token.findall(lead.rpartition(header)[2]) if header else ()
        calls = Calls(header, frozenset(tokens), rest[-1] if rest else "")
        with suppress(BadConversationError):
            _, written, after = after_question({**calling, "content": QUESTION}, _RESULT).partition(RESULT)
            calls = calls._replace(results_need_calls=bool(written), content_follows_results=QUESTION in after)
            if RESULT in after_question(answer, _RESULT):
                calls = calls._replace(results_need_calls=False)
        with suppress(BadConversationError):
            _, written, after = after_question(calling, _RESULT, calling).partition(RESULT)
            if written and self.before_call(after.partition(ANSWER)[0], True, calls) < 0:  # nothing ends the result
                calls = calls._replace(header="")
        return calls


def _call(arguments: object) -> dict[str, Any]:
    return {"id": _RESULT["tool_call_id"], "type": "function", "function": {"name": "f", "arguments": arguments}}


def plain_conversation(contents: list[str]) -> list[Message]:
    return [{"role": ("user", "assistant")[at % 2], "content": content} for at, content in enumerate(contents)]


def _shared(one: str, other: str) -> str:
    return commonprefix([one, other])  # noqa: RUF071
