"""Write getting_started.ipynb from docs/getting-started.md. Run it after you change that page."""

import json
import re
from pathlib import Path

HERE = Path(__file__).parent


def notebook() -> dict:
    page = (HERE.parent / "docs" / "getting-started.md").read_text()
    parts = re.split(r"^```python\n(.*?)^```\n", re.sub(r"\]\((?=[\w-]+\.md)", "](../docs/", page), flags=re.S | re.M)
    cells = []
    for number, part in enumerate(parts):
        kind = (
            {"cell_type": "code", "execution_count": None, "outputs": []} if number % 2 else {"cell_type": "markdown"}
        )
        cells.append({**kind, "id": str(number), "metadata": {}, "source": part.strip().splitlines(keepends=True)})
    kernel = {"name": "python3", "display_name": "Python 3", "language": "python"}
    return {"cells": cells, "metadata": {"kernelspec": kernel}, "nbformat": 4, "nbformat_minor": 5}


if __name__ == "__main__":
    (HERE / "getting_started.ipynb").write_text(json.dumps(notebook(), indent=1) + "\n")
