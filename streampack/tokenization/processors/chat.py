"""Conversations, with the loss on the assistant's turns."""

import json
from collections.abc import Collection, Mapping
from dataclasses import KW_ONLY, dataclass
from datetime import date
from functools import partial
from typing import Any, ClassVar, NamedTuple

import xxhash

from ..._util.checks import check_fields
from ...formats.reader import BadRow
from ...formats.rows import Row, Sample
from ...storage.sharing import once_a_job
from .base import TOO_LONG, Processor, ProcessorOptions, Setting
from .conversations import Conversation, conversation_of
from .forms import DROPPABLE, Writer
from .loss_flags import BadConversationError, read_flags
from .loss_masks import MaskedText
from .marks import without_marks, without_spans
from .templates import Template
from .turns import TurnFinder


@dataclass(frozen=True)
class Chat(ProcessorOptions):
    """Rows that are conversations. The tokens are those of the tokenizer's `apply_chat_template`.

    The targets are the assistant's turns, each with the token that ends it. What the template's prompt supplies, such
    as the role's name, is no target. The name of a special token inside a message stays text. A row can have:

    - `messages` or `conversations`, with OpenAI's, ShareGPT's or Anthropic's keys. `text=` names another column.
    - `prompt` and `completion`; `instruction`, `input` and `output`; or a pair such as `question` and `answer`.
    - `system`, `history`, `tools`, `documents`, `enable_thinking` and `chat_template_kwargs`, which go to the template.
    - `weight`, `loss` or `train` set to 0 or false, on a message or a part of it, which keeps that out of the loss.

    The template needs no `{% generation %}` tags, since the turns are found by rendering it again with stand-ins for
    the answers. If it writes today's date, a run keeps that of its first day. Templates such as Qwen3's drop the
    reasoning of earlier answers, and `train="last"` keeps those answers out of the loss.

    Args:
        train: What the loss is on: "assistant" for each of its turns, "last" for its last turn, or "all".
        template: A chat template, or the name of one of the tokenizer's. By default, the tokenizer's own.
        template_kwargs: Variables for the template, such as {"enable_thinking": False}. A row's own come first.
        too_long: What becomes of a conversation that is longer than a block: "truncate", "drop" or "split". By default
            it is truncated, but the run does not start if most are too long.
        may_drop: What the template may leave out of a conversation, which is otherwise an error: a list of some of
            "reasoning", "answers", "calls", "messages", "tools" and "documents".
    """

    _: KW_ONLY
    train: str = "assistant"
    template: str | None = None
    template_kwargs: Mapping[str, Any] | None = None
    too_long: str | None = None
    may_drop: str | Collection[str] | None = None
    name: ClassVar[str] = "chat"

    def __post_init__(self) -> None:
        check_fields(self, Chat, train=("assistant", "last", "all"), too_long=TOO_LONG, may_drop=DROPPABLE)
        kinds = [self.may_drop] if isinstance(self.may_drop, str) else list(self.may_drop or ())
        object.__setattr__(self, "may_drop", tuple(sorted(set(kinds))) or None)  # so that a state sees equals as equal
        try:
            json.dumps(dict(self.template_kwargs or {}))
        except TypeError as error:
            raise ValueError(
                f"template_kwargs must hold plain JSON values, since a state keeps them: {error}"
            ) from None

    def processor(self, setting: Setting) -> Processor[Any]:
        if self.train != "all":
            self.check_takes_masks(setting)
        sources, tokenizer = self._sources(setting.tokenizer.chat_template), setting.tokenizer
        facts = {"template": xxhash.xxh3_64_hexdigest(json.dumps(sources).encode())}
        if any("strftime_now" in source for source in sources):  # a resume on another day must give the same tokens
            facts["date"] = setting.date or once_a_job("today", lambda: date.today().isoformat())
        variables = {**tokenizer.token_names, **(self.template_kwargs or {})}
        # Some tokenizers do not call their role and tool tokens special.
        tokens = {tokenizer.tokens[id] for id in tokenizer.special_ids}
        tokens |= {token for token in tokenizer.added_tokens if token[0] in "<[" and token in "".join(sources)}
        today = facts.get("date", "2000-01-01")
        ways = [
            _Way(
                Writer(template := Template(source, variables, today), tokenizer.control_pattern, self.may_drop or ()),
                TurnFinder(template, tokens, tokenizer.token_names.get("eos_token")),
            )
            for source in sources
        ]
        try:
            if self.train != "all" or ways[0].finder.lacks_stop:
                ways[0].finder.check()
        except BadConversationError as error:
            raise ValueError(f"On a plain conversation, {error}.") from error.__cause__
        processor = MaskedText(tokenizer, partial(_convert, ways, self.train, setting.takes_masks), self.too_long)
        processor.facts, processor.is_example = facts, True
        return processor

    def _sources(self, own: str | dict[str, str] | None) -> tuple[str, str]:
        """The template for conversations without tools, and that for those with tools."""
        named = own if isinstance(own, dict) else {"default": own} if own else {}
        if self.template is not None:
            if self.template not in named and not ("{{" in self.template or "{%" in self.template):
                raise ValueError(
                    f"template={self.template!r:.60} is neither the text of a chat template nor one of the tokenizer's "
                    f"names for them, {list(named)}. For a template in a file, pass Path(file).read_text()."
                )
            return (named.get(self.template, self.template),) * 2
        if "default" not in named:
            choice = f"one of its names {list(named)}" if named else "a chat model's tokenizer.chat_template"
            raise ValueError(f"The tokenizer has no default chat template. Pass Chat(template=...), such as {choice}.")
        return named["default"], named.get("tool_use", named["default"])


class _Way(NamedTuple):
    """What is known of one template."""

    writer: Writer
    finder: TurnFinder


def _convert(ways: list[_Way], train: str, takes_masks: bool, row: Row, seed: int) -> Sample | BadRow | None:
    """The text of a row's conversation, with the parts to train on. None if the row says to learn none of it."""
    try:
        if (conversation := conversation_of(row)) is None:
            return None
        messages, variables, count = conversation
        writer, finder = ways["tools" in variables]
        answers = [at for at, message in enumerate(messages) if message["role"] == "assistant"]
        if train == "all":
            return _whole(ways["tools" in variables], conversation, answers, takes_masks)
        if not answers or count == 0:
            raise BadConversationError("the conversation has no assistant turn that would be trained on")
        wanted = []
        for turn in range(len(answers) - (count or len(answers)), len(answers)):
            messages[answers[turn]], is_wanted = read_flags(messages[answers[turn]])
            wanted += [turn] * is_wanted
        if not (wanted := wanted[-1:] if train == "last" else wanted):
            return None
        rendering = writer.write(conversation, answers[wanted[-1]], may_cut=True)
        return without_marks(*finder.find(rendering, None if len(wanted) == len(answers) else set(wanted)))
    except BadConversationError as error:
        return BadRow(str(error), error.__cause__)
    except (TypeError, AttributeError) as error:  # any field of a row can hold anything
        return BadRow(f"a field of the conversation has the wrong type ({error})", error)


def _whole(way: _Way, conversation: Conversation, answers: list[int], takes_masks: bool) -> Sample:
    """Every token is a target, but for those that the row marks."""
    flagged = list(map(read_flags, conversation.messages))
    messages, unwanted = [each for each, _ in flagged], {turn for turn, at in enumerate(answers) if not flagged[at][1]}
    if not takes_masks and (unwanted or messages != conversation.messages):
        raise BadConversationError(
            "the row marks some text as not to be learnt, which only objective='clm' can heed. Take that text or its "
            "flags out, in a function that you pass as Source(text=...)"
        )
    last = max((at for at in answers if flagged[at][1]), default=-1)
    rendering = way.writer.write(conversation._replace(messages=messages), last, may_cut=False)
    if not (unwanted or (answers and way.finder.lacks_stop)):
        return without_marks(rendering.text, None)
    text, holes = way.finder.find(rendering, unwanted)
    return without_marks(text, without_spans([0, len(text)], holes))
