"""Rendering a chat template."""

import re
from datetime import date
from itertools import accumulate
from typing import Any

from ..._util.threads import cached
from .conversations import BadConversationError, Message

_EDGE = "\0\ue000\0"
_TAG = re.compile(r"\{%([-+]?)\s*(end)?generation\s*([-+]?)%\}")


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
