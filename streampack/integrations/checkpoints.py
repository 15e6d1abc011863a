"""Telling a Trainer's complete checkpoints from those that a kill has cut short."""

import json
import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from ..errors import StateError, logger
from ..state.saving import STATE_FILE


def last_complete_checkpoint(output_dir: str | os.PathLike[str]) -> str | None:
    """The newest checkpoint that was written to its end, or None. It suits `train(resume_from_checkpoint=...)`."""
    folders = [path for path in Path(output_dir).glob("checkpoint-*") if re.fullmatch(r"checkpoint-\d+", path.name)]
    for folder in sorted(folders, key=lambda path: int(path.name.partition("-")[2]), reverse=True):
        with suppress(StateError):
            read_state(folder)
            return str(folder)
        logger.warning("streampack: passing over %s, which is incomplete", folder)
    return None


def read_state(folder: Path) -> dict[str, Any]:
    try:
        json.loads((folder / "trainer_state.json").read_text())
        state: dict[str, Any] = json.loads((folder / STATE_FILE).read_text())
    except (OSError, ValueError) as error:
        raise StateError(
            f"{folder} is incomplete, or PackedTrainer did not write it ({error}). To keep its model and optimizer "
            "and start the data afresh, set ignore_data_skip=True."
        ) from error
    return state
