"""Looking up a dataset on the Hugging Face Hub. Nothing here touches the Hub's cache on disk."""

from dataclasses import replace

from ..source import HubDataset, Source
from .cards import Card


def look_up(source: Source, dataset: HubDataset, revision: str | None) -> tuple[HubDataset, Card]:
    """The dataset by its full name and at one commit, and its card."""
    from ..storage.hub import HubApi  # aiohttp is slow to import

    found = HubApi(source.storage_options or {}, source.retry_seconds).describe("datasets", dataset.name, revision)
    name = dataset.name if "/" in dataset.name else found["id"]
    return replace(dataset, name=name, revision=found["sha"]), Card.of(name, found["cardData"])
