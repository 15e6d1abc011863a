"""What the tests of `Chat` share."""

from chat_templates import TRAPS, stock
from support import conversations, masked_documents

from streampack import Chat, Source

CHATS = conversations(60)
CHATML = stock(TRAPS["ChatML"])
TOOLS = [{"type": "function", "function": {"name": "add", "parameters": {"a": {"type": "integer"}}}}]


def expected(tokenizer, chats, template=None, **options):
    found = (
        tokenizer.apply_chat_template(
            chat, chat_template=template, return_dict=True, return_assistant_tokens_mask=True, **options
        )
        for chat in chats
    )
    return [tuple(zip(each["input_ids"], map(bool, each["assistant_masks"]), strict=True)) for each in found]


def of_rows(rows, tokenizer, block_size=64, chat=None, **options):
    return masked_documents(Source(lambda: rows, processor=chat or Chat()), tokenizer, block_size, **options)


def trained_text(tokenizer, document):
    return tokenizer.decode([id for id, is_trained in document if is_trained])


def with_calls(arguments=lambda value: value):
    def call(a):
        return {"type": "function", "function": {"name": "add", "arguments": arguments({"a": a, "é": None})}}

    return [
        {"role": "user", "content": "Add them."},
        {"role": "assistant", "content": None, "tool_calls": [call(1), call(2)]},
        {"role": "tool", "content": "three"},
        {"role": "assistant", "content": "It is 3."},
    ]
