"""The `streampack` command."""

import os
import sys

from ..errors import StreamPackError, escaped
from ..storage.base import label_watchers
from .flags import parse
from .terminal import showing_warnings


def main(arguments: list[str] | None = None) -> int:
    options = parse(arguments)
    if sys.stderr.isatty():
        print("Loading PyTorch and the tokenizer ...", file=sys.stderr, flush=True)
    # Only now, because these import torch, which takes seconds.
    from .inspect import inspect
    from .peek import peek
    from .wording import Wording

    wording = Wording(options.flags, options.is_recipe)
    for name in (os.getcwd(), *options.source, options.tokenizer or "", getattr(options, "state", None) or ""):
        wording.note_name(name)
    label_watchers.append(wording.note_name)
    try:
        with showing_warnings(wording):
            return inspect(options, wording) if options.command == "inspect" else peek(options)
    except BrokenPipeError:  # as with `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    except (StreamPackError, OSError, ValueError, TypeError) as error:
        message = wording(str(error))
        if isinstance(error, OSError) and error.filename:
            message = f"{error.filename}: {error.strerror}."
        print(f"streampack: error: {escaped(message, keep_lines=True)}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    finally:
        label_watchers.remove(wording.note_name)
