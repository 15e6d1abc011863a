"""Conversations, with the loss on the assistant's turns."""

import json
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass
from datetime import date
from functools import partial
from typing import Any, ClassVar

import xxhash

from ..._util.checks import check_choice
from ...formats.reader import BadRow
from ...formats.rows import Row, Sample
from ...storage.sharing import once_a_job
from .base import TOO_LONG, Processor, ProcessorOptions, Setting
from .conversations import BadConversationError, Conversation, conversation_of
from .loss_masks import MaskedText
from .templates import Template, form_for
from .turns import TurnFinder


@dataclass(frozen=True)
class Chat(ProcessorOptions):
    """Rows that are conversations. The tokens are those of the tokenizer's `apply_chat_template`.

    Args:
        train: What the loss is on: "assistant" for each of its turns, "last" for its last turn, or "all".
        template: A chat template, or the name of one of the tokenizer's. By default, the tokenizer's own.
        template_kwargs: Variables for the template, such as {"enable_thinking": False}. A row's own come first.
        too_long: What becomes of a conversation that is longer than a block: "split", "drop" or "truncate".
    """

    _: KW_ONLY
    train: str = "assistant"
    template: str | None = None
    template_kwargs: Mapping[str, Any] | None = None
    too_long: str = "split"
    name: ClassVar[str] = "chat"

    def __post_init__(self) -> None:
        check_choice("train", self.train, ("assistant", "last", "all"))
        check_choice("too_long", self.too_long, TOO_LONG)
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
        plain, with_tools = (TurnFinder(Template(source, variables, today), tokens) for source in sources)
        try:
            plain.check() if self.train != "all" else plain.template.render([{"role": "user", "content": "Hi"}], {})
        except BadConversationError as error:
            raise ValueError(f"On a plain conversation, {error}.") from error.__cause__
        processor = MaskedText(tokenizer, partial(_convert, plain, with_tools, self.train), self.too_long)
        processor.facts = facts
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


def _convert(plain: TurnFinder, with_tools: TurnFinder, train: str, row: Row, seed: int) -> Sample | BadRow:
    """The text of a row's conversation, with the parts to train on."""
    try:
        conversation = conversation_of(row)
        finder = with_tools if "tools" in conversation.variables else plain
        variables = conversation.variables
        messages = form_for(finder.template, conversation.messages, variables)
        if train == "all":
            return Sample(finder.template.render(messages, variables), is_framed=False)
        return Sample(*finder.find(messages, variables, _wanted(conversation, train)), is_framed=False)
    except BadConversationError as error:
        return BadRow(str(error), error.__cause__)


def _wanted(conversation: Conversation, train: str) -> set[int] | None:
    """The assistant's turns that are trained on, counted from 0; None for all."""
    weights = [message.get("weight", 1) for message in conversation.messages if message["role"] == "assistant"]
    if any(weight not in (0, 1) for weight in weights):
        raise BadConversationError("a message's `weight` must be 0 or 1, since a turn is trained on or it is not")
    first = 0 if conversation.answers is None else len(weights) - conversation.answers
    if not (wanted := [turn for turn in range(first, len(weights)) if weights[turn]]):
        raise BadConversationError("the conversation has no assistant turn that would be trained on")
    if train == "last":
        wanted = wanted[-1:]
    return None if len(wanted) == len(weights) else set(wanted)
