"""Conversations, with the loss on the assistant's turns."""

import json
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass
from datetime import date
from typing import Any, ClassVar

import xxhash

from .._util.checks import check_choice
from ..errors import warn_once
from ..formats.reader import BadRow
from ..formats.rows import Row, Sample
from ..storage.sharing import once_a_job
from .base import TOO_LONG, Processor, ProcessorOptions, Setting
from .conversations import (
    BadConversationError,
    Conversation,
    Message,
    conversation_of,
    functions_of,
    with_other_arguments,
)
from .masked_text import MaskedText
from .templates import Template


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
        special = [tokenizer.tokens[id] for id in tokenizer.special_ids]
        plain, with_tools = (
            Template(source, variables, special, facts.get("date", "2000-01-01")) for source in sources
        )
        try:
            plain.check() if self.train != "all" else plain.render([{"role": "user", "content": "Hi"}], {})
        except BadConversationError as error:
            raise ValueError(f"On a plain conversation, {error}.") from error.__cause__
        processor = MaskedText(tokenizer, _Converter(plain, with_tools, self.train), self.too_long)
        processor.facts = facts
        return processor

    def _sources(self, own: str | dict[str, str] | None) -> tuple[str, str]:
        """The template for conversations without tools, and that for those with tools."""
        named = own if isinstance(own, dict) else {"default": own} if own else {}
        if self.template is not None:
            return (named.get(self.template, self.template),) * 2
        if "default" not in named:
            choice = f"one of its names {list(named)}" if named else "a chat model's tokenizer.chat_template"
            raise ValueError(f"The tokenizer has no default chat template. Pass Chat(template=...), such as {choice}.")
        return named["default"], named.get("tool_use", named["default"])


class _Converter:
    """Makes a row into the text of its conversation, with the parts to train on."""

    def __init__(self, plain: Template, with_tools: Template, train: str) -> None:
        self._plain, self._with_tools, self._train = plain, with_tools, train

    def __call__(self, row: Row, seed: int) -> Sample | BadRow:
        try:
            conversation = conversation_of(row)
            if functions := [
                function
                for message in conversation.messages
                if "tool_calls" in message
                for function in functions_of(message)
            ]:
                return self._with_calls(conversation, functions)
            return self._sample(conversation, conversation.messages)
        except BadConversationError as error:
            return BadRow(str(error), error.__cause__)

    def _sample(self, conversation: Conversation, messages: list[Message]) -> Sample:
        template = self._with_tools if "tools" in conversation.variables else self._plain
        if self._train == "all":
            return Sample(template.render(messages, conversation.variables), is_framed=False)
        if conversation.answers == 0 or not any(message["role"] == "assistant" for message in messages):
            raise BadConversationError("the conversation has no assistant turn, so nothing in it would be trained on")
        text, edges = template.turns(messages, conversation.variables)
        turns = 1 if self._train == "last" else conversation.answers or len(edges)
        return Sample(text, edges[-2 * turns :], is_framed=False)

    def _with_calls(self, conversation: Conversation, functions: list[Any]) -> Sample:
        """Templates differ in whether they take a call's arguments as an object or as JSON, and need a `content`."""
        given, faults = conversation.messages, []
        for messages in (given, [{"content": "", **message} for message in given]):
            for swaps in (False, True):
                try:
                    sample = self._sample(conversation, with_other_arguments(messages) if swaps else messages)
                except BadConversationError as error:
                    faults.append(error)
                    continue
                strings = (each.get("arguments") for each in functions)
                if swaps or not any(
                    isinstance(one, str) and json.dumps(one, ensure_ascii=False) in sample.text for one in strings
                ):
                    if not all(str(function.get("name")) in sample.text for function in functions):
                        warn_once(
                            "the chat template does not write tool calls, so the model learns those turns without them."
                        )
                    return sample
        raise faults[0]
