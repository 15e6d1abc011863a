"""Chat templates that each have a trap. `«` and `»` mark what should be trained on.

Without the marks a template is like a stock one. With tags in their place it is its twin, for transformers' own mask.
"""

_CHATML_OTHERS = "{{ '<|im_start|>' + m.role + '\\n' + m.content + '<|im_end|>\\n' }}"
_PROMPT = "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"


def _chatml(turn, before="", prompt=_PROMPT):
    return (
        before + "{% for m in messages %}{% if m.role == 'assistant' %}{{ '<|im_start|>assistant\\n' }}" + turn
        + "{{ '\\n' }}{% else %}" + _CHATML_OTHERS + "{% endif %}{% endfor %}" + prompt
    )  # fmt: skip


_LAST_QUESTION = (
    "{% set ns = namespace(last=-1) %}{% for m in messages %}{% if m.role == 'user' %}{% set ns.last = loop.index0 %}"
    "{% endif %}{% endfor %}{% if ns.last < 0 %}{{ raise_exception('No user query.') }}{% endif %}"
)
_SPLIT_THOUGHT = (
    "{% set answer = m.content.split('</think>')[-1].lstrip('\\n') %}"
    "{% set thought = m.content.split('</think>')[0].split('<think>')[-1].strip() if '</think>' in m.content else '' %}"
)
_CALLS = (
    "{% for call in m.tool_calls or [] %}{{ '<tool_call>' + call.function.name + ' ' }}"
    "{{ call.function.arguments | tojson }}{{ '</tool_call>' }}{% endfor %}"
)
_TOOLS = "{% if tools %}{{ 'Tools: ' }}{{ tools | tojson }}{{ '\\n' }}{% endif %}"

TRAPS = {
    "ChatML": _chatml("«{{ m.content + '<|im_end|>' }}»"),
    "it drops earlier thinking, and refuses a part of a conversation": _chatml(
        _SPLIT_THOUGHT + "«{% if loop.index0 > ns.last %}{{ '<think>\\n' + thought + '\\n</think>\\n\\n' }}{% endif %}"
        "{{ answer + '<|im_end|>' }}»",
        _LAST_QUESTION,
    ),
    "its prompt opens the thinking": _chatml(
        _SPLIT_THOUGHT + "{% if loop.index0 > ns.last %}{{ '<think>\\n' }}{% endif %}«{% if loop.index0 > ns.last %}"
        "{{ thought + '\\n</think>\\n\\n' }}{% endif %}{{ answer + '<|im_end|>' }}»",
        _LAST_QUESTION,
        _PROMPT.replace("assistant\\n", "assistant\\n<think>\\n"),
    ),
    "it trims, writes a BOS, and has an example in its system prompt": _chatml(
        "«{{ m.content | trim + '<|im_end|>' }}»",
        "{{ bos_token + 'Answer like this: <|im_start|>assistant\\nYes.<|im_end|>\\n' }}",
    ),
    "it rewrites earlier turns": _chatml("«{{ (m.content if loop.last else m.content[:9] | upper) + '<|im_end|>' }}»")
    .replace("m.content[:9] | upper", "m.content | upper | replace('E', '')"),
    "its spaces merge with the answer": (
        "{% for m in messages %}{% if m.role == 'assistant' %}{{ 'Assistant: ' }}«{{ m.content + eos_token }}»"
        "{% else %}{{ m.role | title + ': ' + m.content + '\\n' }}{% endif %}{% endfor %}"
        "{% if add_generation_prompt %}{{ 'Assistant: ' }}{% endif %}"
    ),
    "it has no generation prompt": (
        "{{ bos_token }}{% for m in messages %}{% if m.role == 'assistant' %}{{ ' ' }}"
        "«{{ m.content | trim + ' ' + eos_token }}»"
        "{% else %}{{ '[INST] ' + m.content + ' [/INST]' }}{% endif %}{% endfor %}"
    ),
    "it has no special token": (
        "{% for m in messages %}{% if m.role == 'assistant' %}{{ '### Response:\\n' }}"
        "«{{ m.content + '\\n[END]' }}»{{ '\\n' }}"
        "{% else %}{{ '### Instruction:\\n' + m.content + '\\n\\n' }}{% endif %}{% endfor %}"
        "{% if add_generation_prompt %}{{ '### Response:\\n' }}{% endif %}"
    ),
    "it ends with an EOS of its own": _chatml(
        "«{{ m.content + '<|im_end|>' }}»", prompt=_PROMPT.replace("{% endif %}", "{% else %}<|endoftext|>{% endif %}")
    ),
    "it ends a turn with two tokens": _chatml("«{{ m.content + '<|endoftext|><|im_end|>' }}»"),
    "only the next role's token ends a turn": (
        "{% for m in messages %}{% if m.role == 'assistant' %}{{ '<|im_start|>' }}«{{ m.content }}"
        "{% if not loop.last %}{{ '<|im_end|>' }}{% endif %}»{% else %}"
        "{% if not loop.previtem or loop.previtem.role != 'assistant' %}{{ '<|im_end|>' }}{% endif %}{{ m.content }}"
        "{% endif %}{% endfor %}{% if add_generation_prompt %}{{ '<|im_start|>' }}{% endif %}"
    ),
}  # fmt: skip
WITH_TOOLS = {
    "calls follow the content": _chatml("«{{ m.content or '' }}" + _CALLS + "{{ '<|im_end|>' }}»", _TOOLS),
    "calls replace the content, and end with another token": _chatml(
        "«{% if m.tool_calls %}" + _CALLS + "{{ '<|endoftext|>' }}{% else %}{{ m.content + '<|im_end|>' }}{% endif %}»",
        _TOOLS,
    ),
    "a result needs its call": _chatml(
        "«{{ m.content or '' }}" + _CALLS + "{{ '<|im_end|>' }}»",
        "{% for m in messages %}{% if m.role == 'tool' "
        "and not (loop.previtem.tool_calls or loop.previtem.role == 'tool') %}"
        "{{ raise_exception('A result without a call.') }}{% endif %}{% endfor %}",
    ),
    "it writes only a turn's first call, and names that in the result": (
        "{% set ns = namespace(name=none) %}{% for m in messages %}{% if m.role == 'assistant' %}"
        "{{ '<|im_start|>assistant' }}«{% if m.tool_calls %}{% set ns.name = m.tool_calls[0].function.name %}"
        "{{ ' <tool_call>' + ns.name + ' ' }}{{ m.tool_calls[0].function.arguments | tojson }}{{ '<|endoftext|>' }}"
        "{% else %}{{ ' ' + m.content + '<|im_end|>' }}{% endif %}»"
        "{% else %}{{ '<|im_start|>' + (ns.name if m.role == 'tool' else m.role) + ' ' }}{{ m.content }}"
        "{{ '<|im_end|>' }}{% endif %}{% endfor %}"
        "{% if add_generation_prompt %}{{ '<|im_start|>assistant' }}{% endif %}"
    ),
    "results lie inside the turn, and only after their calls": (
        "{% set ns = namespace(called=false) %}{% for m in messages %}{% if m.role == 'assistant' %}"
        "{% if not ns.called %}{{ '<|im_start|>assistant\\n' }}{% endif %}{% set ns.called = m.tool_calls %}"
        "«" + _CALLS + "{{ '<|endoftext|>' if m.tool_calls else m.content + '<|im_end|>' }}»"
        "{% for r in m.tool_responses or [] %}{{ r | tojson }}{{ '<file_sep>' }}{% endfor %}"
        "{% elif m.role == 'tool' %}{% if ns.called %}{{ m.content | tojson }}{{ '<file_sep>' }}{% endif %}"
        "{% else %}{% set ns.called = false %}" + _CHATML_OTHERS + "{% endif %}{% endfor %}" + _PROMPT
    ),
    "the question brings the header, and no header follows a result": (
        "{% for m in messages %}{% if m.role == 'assistant' %}«{{ m.content or '' }}" + _CALLS + "{{ '<|im_end|>' }}»"
        "{% elif m.role == 'tool' %}{% if loop.previtem.tool_calls or loop.previtem.role == 'tool' %}"
        "{{ '<repo_name>' }}{{ m.content }}{{ '<file_sep>' }}{% endif %}"
        "{% else %}{{ '<|im_start|>' + m.content + '<|endoftext|>' }}{% endif %}{% endfor %}"
    ),
}  # fmt: skip


def stock(template):
    return template.replace("«", "").replace("»", "")


def twin(template):
    return template.replace("«", "{% generation %}").replace("»", "{% endgeneration %}")
