"""Rendering a chat template."""

import re
from datetime import date
from itertools import accumulate
from typing import Any, NamedTuple

from ..._util.threads import cached
from .loss_flags import BadConversationError, Message

# Stand-ins for the texts of messages. They are digits, which no filter of a template alters.
ANSWER, QUESTION, RESULT = "90817263544536271809", "80716253433526170898", "70615243322516079887"
_EDGE = "\0\ue000\0"
_TAG = re.compile(r"\{%([-+]?)\s*(end)?generation\s*([-+]?)%\}")


class Rendering(NamedTuple):
    """What a template was given, and what it wrote."""

    messages: list[Message]
    variables: dict[str, Any]
    text: str
    tags: list[int]  # where each `{% generation %}` block starts and ends in the text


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

    def render_with_tags(self, messages: list[Message], variables: dict[str, Any]) -> Rendering:
        parts = self._render(messages, variables).split(_EDGE)
        return Rendering(messages, variables, "".join(parts), list(accumulate(map(len, parts[:-1]))))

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
