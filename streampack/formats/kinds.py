"""Recognising what a file holds, by its name and by its first bytes. All that is known of that is in one table."""

import re
from collections.abc import Collection
from typing import NamedTuple

from ..storage import compression
from ..storage.content import loosely_decoded

PRESUMED_TEXT = "presumed text"  # the format of a file that is plain text, unless its first bytes show otherwise
SPLIT_ARCHIVE = "archive of splits"  # the format of an archive in which only the members can tell the split asked for
TOKENS = "tokens"  # the format of token files. A name alone does not give it, as so much else is called .bin or .npy.
ARCHIVES = ("archive", SPLIT_ARCHIVE)


class Kind(NamedTuple):
    """One kind of file."""

    name: str  # as it stands in a sentence
    extensions: str = ""
    signature: str = ""  # a pattern for its start: for its bytes if it is binary, and otherwise for its text
    format: str | None = None  # that reads it
    advice: str = ""  # what to do instead, if it is met where it cannot be read
    is_binary: bool = False


def _binary(name: str, extensions: str, signature: str = "", advice: str = "Leave it out.") -> Kind:
    return Kind(name, extensions, signature, None, advice, is_binary=True)


_RENAME = "Give it its usual extension."
_EXPORT = "Export its text as JSONL or Parquet first."
_IF_TOKENS = "If it holds token ids, name it by itself and pass Source(..., format='tokens'). Otherwise leave it out."
_IF_JSON = "To read its rows, pass Source(..., format='jsonl'). Among files of other kinds, end its name in .jsonl."
_JSON = r"""(\{\s*["'][^"'\n]*["']\s*:|\[\s*(\{\s*"|\[\s*"|("[^\n]*"|\d+),\s*")|"\{\\"|\{\}\s+\{)"""
_URL = r"(https?|ftp|s3|gs|hf)://\S+"
_CODE = (
    "asm bash bat c cc cjs clj cmake cpp cs css cu cxx dart el erl ex f90 go h hpp hs ipynb java jl js jsx kt lua m "
    "mjs ml php pl ps1 pxd py pyi pyx r rb rs sbatch scala scss sh slurm sql swift tcl ts tsx vue zig"
)
TOKEN_FILES = _binary(
    "an array, or tokens as Megatron, nanoGPT and datatrove write them",
    "bin idx ds npy",
    r"MMIDIDX\0|\x93NUMPY|\x88\xd8\x34\x01\x01\0|\xa1\xd9\x34\x01\x07\0",
    _IF_TOKENS,
)
KINDS = (
    Kind("JSON lines", "jsonl ndjson jsonlines", format="jsonl"),
    Kind("JSON", "json", rf"\s*{_JSON}", "json", _IF_JSON),
    Kind("CSV", "csv", format="csv"),
    Kind("TSV", "tsv", format="tsv"),
    Kind("text", "txt text", format=PRESUMED_TEXT),
    Kind("source code", _CODE),
    Kind("Parquet", "parquet pq parq", r"PAR1\x15", "parquet", "Pass Source(..., format='parquet').", True),
    Kind(
        "Arrow",
        "arrow arrows feather ipc",
        r"ARROW1\0|\xff{4}..\0\0",
        "arrow",
        "Pass Source(..., format='arrow').",
        True,
    ),
    _binary("an office document", "doc docx odt xls xlsx ods ppt pptx epub", advice=_EXPORT),
    _binary("a program or a library", "pyc pyo so o a dll exe dylib class jar whl mo"),
    _binary("an array or a checkpoint", "npz pt pth pkl pik pickle safetensors"),
    Kind("a tar archive", "tar tgz tbz2 txz tzst", r".{257}ustar[\0 ]", "archive", _RENAME, True),
    Kind("a zip archive", "zip", r"PK\x03\x04", "archive", _RENAME, True),
    Kind("a WARC file of Common Crawl", "", r"WARC/\d\.\d+\r?\n", "warc"),
    Kind("WikiExtractor's output", "", r'\s*<doc id="[^>]*\btitle="', "wikiextractor"),
    Kind(
        "a MediaWiki XML dump",
        signature=r"\s*(<\?xml[^>]*>\s*)?<mediawiki",
        advice="Run WikiExtractor on it, whose output can be read, or use a dataset of Wikipedia's plain text.",
    ),
    Kind(
        "XML or HTML",
        "xml nxml sgml html htm xhtml",
        r"(?i:\s*(<\?xml\s|<!doctype\s|<html[\s>]|<doc>\s*<|<doc\s\w+=|<(a\shref|head|pre|title)\b))",
        advice="Extract its text first. If it is a folder's page on a web server, end the URL with a slash.",
    ),
    Kind(
        "a list of URLs",
        signature=rf"\s*{_URL}(\s+{_URL}){{0,19}}(\s*\Z|(\s+{_URL}){{20}})",
        advice="If they are the addresses of your data files, pass them in a list as the source.",
    ),
    TOKEN_FILES,
    _binary("an MDS shard of MosaicML Streaming", "mds", advice=_EXPORT),
    _binary("a TFRecord file", "tfrecord tfrecords array_record", advice=_EXPORT),
    _binary("a database", "db sqlite duckdb lmdb mdb lance", r"SQLite format 3\0", _EXPORT),
    _binary("an HDF5, Avro or ORC file", "h5 hdf5 avro orc", r"\x89HDF|Obj\x01", _EXPORT),
    _binary("a PDF document", "pdf", r"%PDF-\d", _EXPORT),
    _binary("a 7z, RAR or Snappy archive", "7z rar snappy sz lzma", r"7z\xbc\xaf|Rar!\x1a", "Unpack it first."),
    _binary(
        "an image, a sound or a font", "png jpg jpeg gif ico bmp webp tif tiff mp3 mp4 wav flac ogg ttf otf woff woff2"
    ),
)
FORMATS = {kind.format for kind in KINDS if kind.format} | {"text", SPLIT_ARCHIVE, TOKENS}
_BINARY = _binary("binary data", "", advice="Leave it out, or export its text as JSONL or Parquet.")
LATE_JSON = Kind(
    "JSON lines with a first line that is no JSON",
    advice="To read its rows and skip the other lines, pass Source(..., format='jsonl', on_error='skip').",
)
_JSON_LINE = re.compile(rf"\n[ \t]*(?=\{{){_JSON}")
_BY_EXTENSION = {extension: kind for kind in KINDS for extension in kind.extensions.split()}
_SIGNATURES = [(kind, re.compile(kind.signature, re.DOTALL)) for kind in KINDS if kind.signature]
_CONTROL = re.compile("[\x00-\x08\x0e-\x1a\x1c-\x1f]")
_TOKEN_ENDING = re.compile(r"((_text_(document|sentence))?\.(bin|idx)|(_(un|doc_|chunk_)?shuffled)?\.ds|\.npy)$")
CODE = _BY_EXTENSION["py"]


def extension(label: str, compressed: Collection[str] = compression.EXTENSIONS) -> tuple[str, bool]:
    """The extension that tells the format, and whether one for compression follows it."""
    stem, dot, last = label[label.rfind("/") + 1 :].lower().rpartition(".")
    if dot and last in compressed:
        return stem.rpartition(".")[2] if "." in stem else "", True
    return last if dot else "", False


def kind_by_name(label: str) -> Kind | None:
    return _BY_EXTENSION.get(extension(label)[0])


def format_by_name(label: str) -> str | None:
    return kind.format if (kind := _BY_EXTENSION.get(extension(label)[0])) else None


def stem_of(label: str) -> str:
    """Without the extensions that tell the format and the compression, or what a writer of tokens adds to a name."""
    ending, is_compressed = extension(label)
    if _BY_EXTENSION.get(ending) is TOKEN_FILES:
        return _TOKEN_ENDING.sub("", label)
    return label.rsplit(".", is_compressed + bool(ending in _BY_EXTENSION and _BY_EXTENSION[ending].format))[0]


def kind_by_content(label: str, head: bytes, encoding: str | None) -> Kind | None:
    """What a file is, going by its first bytes once unpacked. None for anything that may be plain text."""
    raw, text, named = head.decode("latin-1"), loosely_decoded(head, encoding), kind_by_name(label)
    has_controls = bool(_CONTROL.search(loosely_decoded(head, None)))
    if named and named.is_binary and not named.format and has_controls:  # first, as many of these are zip files
        return named
    for kind, signature in _SIGNATURES:
        if signature.match(raw if kind.is_binary else text):
            return kind
    if named and named.advice and not named.is_binary and not named.format and text.lstrip().startswith("<"):
        return named
    is_garbled = has_controls and "\ufffd" in loosely_decoded(head, None)
    return _BINARY if is_garbled and len(_CONTROL.findall(text)) * 20 > len(text) else None


def has_late_json(text: str) -> bool:
    """Whether a file that starts so is JSON lines after a header or a damaged line. Prose may only quote some."""
    text = text if "\n" in text else text.replace("\r", "\n")  # as the readers do
    if not (first := _JSON_LINE.search(text)):
        return False
    header, lines = text[: first.start()], list(filter(str.strip, text[first.start() :].split("\n")))
    rows = [line for line in lines if _JSON_LINE.match(f"\n{line}")]
    may_differ = 1 + len(rows) // 10 if len(rows) > 2 else 0  # the last line may be cut short, and others damaged
    is_most = len(rows) > header.count("\n") + 1 or sum(map(len, rows)) > len(header)
    return is_most and len(lines) - len(rows) <= may_differ


def refusal(label: str, kind: Kind) -> str:
    as_it_is = "" if kind.is_binary else " To train on it as it is, pass Source(..., format='text')."
    return f"{label} is {kind.name}, and not plain text. {kind.advice}{as_it_is}"
