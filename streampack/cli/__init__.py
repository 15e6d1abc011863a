"""The `streampack` command."""

import os
import sys

from ..errors import StreamPackError
from .flags import parse, wording
from .terminal import escaped, showing_warnings


def main(arguments: list[str] | None = None) -> int:
    options = parse(arguments)
    if sys.stderr.isatty():
        print("Loading PyTorch and the tokenizer ...", file=sys.stderr, flush=True)
    # Only now, because these import torch, which takes seconds.
    from .inspect import inspect
    from .peek import peek

    try:
        with showing_warnings(wording(options)):
            return inspect(options) if options.command == "inspect" else peek(options)
    except BrokenPipeError:  # as with `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    except (StreamPackError, OSError, ValueError, TypeError) as error:
        print(f"streampack: error: {escaped(wording(options)(str(error)), keep_lines=True)}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
