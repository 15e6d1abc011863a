"""A private copy of the user's tokenizer, and what its special tokens are."""

import copy
import os
import re
from typing import Any

import numpy as np
import tokenizers
import xxhash

from .._util.arrays import Array
from .._util.threads import cached
from .engines import Blueprint, PythonTokenizer, Tokenizers, is_byte_level
from .libraries import Library, Tiktoken, library_of, load_sentencepiece

# A bare tokenizer or an Encoding does not say what its special tokens are for, so they go by their usual names.
_USUAL_NAMES = {
    "eos": ("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "[EOS]"),
    "pad": ("<pad>", "[PAD]", "<|pad|>", "<|padding|>"),
    "mask": ("<mask>", "[MASK]"),
}
_STARTS_OF_TEXT = ("<|bos|>", "<|begin_of_text|>", "<|startoftext|>", "<s>", "<bos>", "[BOS]")
# An instruct tokenizer's EOS often ends a turn. The token that ended its base model's documents is then one of these.
_ENDS_OF_TEXT = (*_USUAL_NAMES["eos"], "<\uff5cend\u2581of\u2581sentence\uff5c>", "<EOS_TOKEN>")
_ENDS_A_TURN = re.compile(r"im_end|eo[tm](?![a-z])|turn|assistant|<\|(?:end|user)\|>", re.IGNORECASE)
# Qwen and DeepSeek do not call all their control tokens special. Other added tokens, such as "<code>", stand for text.
_LOOKS_LIKE_CONTROL = re.compile(r"<[|\uff5c].+[|\uff5c]>|<fim[_-]\w+>")
# SentencePiece calls no user-defined symbol special.
_SPECIAL_SYMBOL = re.compile(
    rf"(?i:[<\[](?:bos|eos|pad|mask|cls|sep)[>\]])|<extra_id_\d+>|<(?:start|end)_of_\w+>|{_LOOKS_LIKE_CONTROL.pattern}"
)
_ONE_BYTE = re.compile("^<0x..>$|\u2581")  # as SentencePiece writes a raw byte and a space
# What these tokenize to is part of every saved state, so they never change. They avoid recent characters,
# which a newer `tokenizers` may class differently.
FINGERPRINT = (
    "The quick brown fox doesn't jump; it's 1234567.89 km away, isn't it?",
    "  Two spaces,\ta tab,\n\nblank lines and a trailing space ",
    "def f(x):\n    return {'a': x ** 2}  # CamelCase snake_case HTTPServer",
    "Caf\u00e9 cafe\u0301 \u00c5ngstr\u00f6m STRASSE stra\u00dfe \ufb01n \uff21\uff22",
    "\u4e2d\u6587\u3002\u041f\u0440\u0438\u0432\u0435\u0442 \u0645\u0631\u062d\u0628\u0627 \ud55c\uad6d\uc5b4",
)

Reference = Tokenizers | PythonTokenizer | Library


class TokenizerAdapter:
    """Gives every kind of tokenizer one interface: its ids, its special tokens and its fingerprint."""

    def __init__(self, tokenizer: Any, separator: str | int | None = None, bos: str | int | None = None) -> None:
        if isinstance(tokenizer, str | os.PathLike):
            tokenizer = load_tokenizer(os.fspath(tokenizer))
        library = library_of(tokenizer)
        is_bare = bool(library) or isinstance(tokenizer, tokenizers.Tokenizer)
        if not is_bare and not hasattr(tokenizer, "all_special_ids"):
            raise TypeError(
                "tokenizer must be a Hub name, a folder, a transformers tokenizer, a tokenizers.Tokenizer, a "
                f"tiktoken.Encoding, or a SentencePieceProcessor or its .model file, not {type(tokenizer).__name__}"
            )
        backend = tokenizer if is_bare else getattr(tokenizer, "backend_tokenizer", None)
        self.reference: Reference  # it takes the name of a control token for that token
        self.splits_special_tokens = bool(
            getattr(tokenizer, "encode_special_tokens" if is_bare else "split_special_tokens", False)
        )
        if library:
            self.reference, added = library, library.added
            framed = [*library.frame[0], *library.encode(["a"]).ids.tolist(), *library.frame[1]]
        elif backend is None:
            self.reference = PythonTokenizer(copy.deepcopy(tokenizer))
            self.reference.backend.split_special_tokens = False
            framed, added = self.reference.backend("a")["input_ids"], tokenizer.added_tokens_decoder
        else:
            self.reference = Tokenizers(Blueprint(backend))
            framed, added = self.reference.backend.encode("a").ids, backend.get_added_tokens_decoder()
        self.added_tokens_by_id = {id: added[id].content for id in sorted(added)}
        self.added_tokens = list(self.added_tokens_by_id.values())
        self.special_ids = {id for id, token in added.items() if token.special}
        if library:
            self.special_ids |= {id for id, name in self.added_tokens_by_id.items() if _SPECIAL_SYMBOL.fullmatch(name)}
        self.prefix, self.suffix = self._frame(framed)

        if is_bare:
            special = {added[id].content: id for id in self.special_ids}
            found = {role: [special[n] for n in names if n in special] for role, names in _USUAL_NAMES.items()}
            roles = {role: ids[0] if len(ids) == 1 else None for role, ids in found.items()}
            start = next((special[name] for name in _STARTS_OF_TEXT if name in special), None)
            roles |= {"bos": start, **library.roles} if library else {}
        else:
            roles = {role: getattr(tokenizer, f"{role}_token_id") for role in _USUAL_NAMES}
            self.special_ids |= set(tokenizer.all_special_ids)
        self.eos: int | None = roles["eos"]
        self.pad, self.mask = roles["pad"], roles["mask"]
        self.bos = self.prefix[0] if self.prefix and (is_bare or self.prefix[0] == tokenizer.bos_token_id) else None
        # RoBERTa and its kin, which fairseq made, count positions from after the id of their padding.
        has_frame = self.suffix and [self.added_tokens_by_id.get(id) for id in self.prefix] in (["<s>"], ["<cls>"])
        is_roberta = has_frame and not library and (self.pad == 1 or "Roberta" in type(tokenizer).__name__)
        self.first_position = self.pad + 1 if is_roberta and self.pad is not None else 0
        self.has_separator = separator is not False
        self.separator = None if separator is None or separator is False else self.id_of(separator, "separator")
        # What a chat template is rendered with. A bare tokenizer has no template, and only the usual names.
        self.chat_template = copy.copy(getattr(tokenizer, "chat_template", None))
        named = {f"{role}_token": added[id].content for role, id in {"bos": self.bos, **roles}.items() if id in added}
        self.token_names = named if is_bare else dict(tokenizer.special_tokens_map)
        self.special_ids |= {id for id in (*self.prefix, *self.suffix, self.separator) if id is not None}
        self.control_tokens: dict[int, str] = {}  # by id
        looking_so = (id for id, token in self.added_tokens_by_id.items() if _LOOKS_LIKE_CONTROL.fullmatch(token))
        self.add_control_tokens({*self.special_ids, *looking_so})
        self.end_of_text = self._end_of_text()
        self.starts_separate = False  # whether the next document's BOS is all that ends a document
        is_like_nanochat = library and self.end_of_text is None and self.separator is None and roles["bos"] is not None
        if bos is not None or is_like_nanochat:
            self._choose_bos(True if bos is None else bos)

    def _choose_bos(self, given: str | int) -> None:
        own = self.bos
        self.bos = None if given is False else self._start_token() if given is True else self.id_of(given, "bos")
        if self.bos is None:
            self.prefix = []
        elif self.bos != own:
            self.prefix = self.prefix if self.prefix[:1] == [self.bos] else [self.bos]
            self.special_ids.add(self.bos)
            self.add_control_tokens({self.bos})
            # One token between two documents is enough, where the BOS is the EOS too, or there is no EOS.
            has_no_end = self.end_of_text is None and not self.suffix
            self.starts_separate = self.separator is None and (self.end_of_text == self.bos or has_no_end)

    def _start_token(self) -> int:
        if (start := self._usual_start()) is None:
            raise ValueError("The tokenizer has no token that starts or ends a text. Name one with bos=.")
        return start

    def _usual_start(self) -> int | None:
        """An instruct tokenizer may call the start of a turn its BOS. Its base model began a text with another one."""
        ids = {name: id for id, name in self.control_tokens.items() if name != "<|im_start|>"}
        named = (ids.get(name or "") for name in (self.token_names.get("bos_token"), *_STARTS_OF_TEXT))
        return next((id for id in (*self.prefix, *named, self.end_of_text) if id is not None), None)

    @property
    def document_marks(self) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """In tokens that another program has made: the ids that begin a document, and those that end one."""
        start, last = self._usual_start(), (self.end_of_text, self.separator, *self.suffix[-1:])
        ends = tuple(id for id in self.control_tokens if id in last)
        return tuple(id for id in self.control_tokens if id == start and id not in ends), ends

    def how_to_add(self, tokens: str, in_transformers: str) -> str:
        """Advice for an error, without its full stop."""
        return self.reference.how_to_add.format(tokens) if isinstance(self.reference, Library) else in_transformers

    def add_control_tokens(self, ids: set[int]) -> None:
        """Before any text is tokenized. An ordinary token or a space cannot be one, since text needs those."""
        wanted = ids | self.control_tokens.keys()
        self.control_tokens = {
            id: token for id, token in self.added_tokens_by_id.items() if id in wanted and token.strip()
        }
        if isinstance(self.reference, Tokenizers):
            self.reference.blueprint.set_control_tokens(self.control_tokens)
            self.reference = Tokenizers(self.reference.blueprint)
        elif isinstance(self.reference, Library):
            self.reference = self.reference.finding(self.control_tokens)

    def _end_of_text(self) -> int | None:
        ids = {token: id for id, token in self.control_tokens.items()}
        eos = next((token for token, id in ids.items() if id == self.eos and token not in _ENDS_OF_TEXT), None)
        ends_a_turn = eos and (_ENDS_A_TURN.search(eos) or eos in str(self.chat_template or ""))
        return next((ids[usual] for usual in _ENDS_OF_TEXT if ends_a_turn and usual in ids), self.eos)

    @cached
    def control_pattern(self) -> re.Pattern[str]:
        """Finds the names of the control tokens in a text."""
        names = sorted(self.control_tokens.values(), key=len, reverse=True)
        return re.compile("|".join(map(re.escape, names)) or "(?!)")

    @cached
    def text_reference(self) -> Reference:
        """As `reference`, but it makes no control token of any characters."""
        if isinstance(self.reference, Library):
            return self.reference.finding(dict.fromkeys(self.control_tokens))
        if isinstance(self.reference, PythonTokenizer):
            return PythonTokenizer(self.reference.backend, self.control_pattern)
        return Tokenizers(self.reference.blueprint, splits=True)

    def _frame(self, framed: list[int]) -> tuple[list[int], list[int]]:
        """What the tokenizer puts before and after a text."""
        plain = self.reference.encode(["a"]).ids.tolist()
        start = next((i for i in range(len(framed)) if framed[i : i + len(plain)] == plain), 0)
        return framed[:start], framed[start + len(plain) :]

    def id_of(self, token: str | int, argument: str) -> int:
        if isinstance(token, int) and not isinstance(token, bool) and 0 <= token < len(self.tokens):
            return token
        if isinstance(token, str) and token:
            ids = [self.tokens.index(token)] if token in self.tokens else self.reference.encode([token]).ids.tolist()
            if len(ids) == 1:
                return int(ids[0])
        raise ValueError(f"{argument} must be one token of the tokenizer, or its id; {token!r} is neither")

    @cached
    def tokens(self) -> list[str]:
        """By id; empty where an id is unused."""
        if isinstance(self.reference, Library):
            return self.reference.tokens
        backend, tokens = self.reference.backend, list[str]()
        if isinstance(
            self.reference, Tokenizers
        ):  # several times as quick as `get_vocab`, if each id has its own token
            tokens = list(map(backend.model.id_to_token, range(backend.get_vocab_size(with_added_tokens=False))))
        if tokens and all(tokens) and len(set(tokens)) == len(tokens):
            ids = {token.content: id for id, token in backend.get_added_tokens_decoder().items()}
        else:
            ids, tokens = backend.get_vocab(), []
        tokens += [""] * (max(ids.values(), default=0) + 1 - len(tokens))
        for token, id in ids.items():
            tokens[id] = max(token, tokens[id])
        return tokens

    def size(self) -> int:
        """The highest id and one more."""
        return len(self.tokens)

    @cached
    def is_ordinary(self) -> Array:
        """By id: whether a token may be masked, or drawn as a replacement."""
        ordinary = np.fromiter(map(bool, self.tokens), bool)
        ordinary[list(self.special_ids)] = False
        return ordinary

    @property
    def is_byte_level(self) -> bool:
        """Whether its tokens have a character for each byte."""
        reference = self.reference
        return isinstance(reference, Tiktoken) or (
            isinstance(reference, Tokenizers) and is_byte_level(reference.backend)
        )

    @cached
    def token_bytes(self) -> Array:
        """By id: the bytes of text that a token stands for, with the space before a word. A special token has none."""
        backend, tokens = self.reference.backend, self.tokens
        prefix = getattr(getattr(backend, "model", None), "continuing_subword_prefix", None)
        if self.is_byte_level:
            sizes = np.fromiter(map(len, tokens), np.int32)
        elif prefix:  # WordPiece
            sizes = np.array(
                [len(token.removeprefix(prefix).encode()) + (not token.startswith(prefix)) for token in tokens]
            )
        else:
            sizes = np.array([len(_ONE_BYTE.sub(" ", token).encode()) for token in tokens])
        if not isinstance(self.reference, Library):  # SentencePiece spells its symbols like its other pieces
            sizes[list(self.added_tokens_by_id)] = [len(token.encode()) for token in self.added_tokens]
        sizes[list(self.special_ids)] = 0
        return sizes

    @cached
    def digest(self) -> str:
        """Of what the tokenizer does, so that another way to save or load it makes no difference."""
        return self._digest_of(self.tokens)

    @cached
    def base_digest(self) -> str:
        """The same without the added tokens, in which an instruct tokenizer may differ from its base model's."""
        return self._digest_of(
            [f"{id} {token}" for id, token in enumerate(self.tokens) if id not in self.added_tokens_by_id]
        )

    def _digest_of(self, tokens: list[str]) -> str:
        digest = xxhash.xxh3_64("\0".join(tokens).encode("utf-8", "surrogatepass"))
        digest.update(self.reference.encode(list(FINGERPRINT)).ids.astype("<i4").tobytes())
        return digest.hexdigest()

    def decode(self, ids: list[int]) -> str:
        if isinstance(self.reference, Library):
            return self.reference.decode(ids)
        return str(self.reference.backend.decode(ids, skip_special_tokens=False))


def load_tokenizer(name: str, **options: Any) -> Any:
    if name.endswith(".json") and os.path.isfile(name):
        return tokenizers.Tokenizer.from_file(name)
    if os.path.isfile(name) or (name.endswith(".model") and not os.path.isdir(name)):
        return load_sentencepiece(name)
    from transformers import AutoTokenizer  # what it loads can differ from the tokenizer.json on the Hub

    return AutoTokenizer.from_pretrained(name, **options)
