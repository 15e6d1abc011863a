"""Looking up a dataset on the Hugging Face Hub. Nothing here touches the Hub's cache on disk."""

from ..storage.retries import Retries
from .cards import Card
from .source import HubDataset, Source


def look_up(source: Source, dataset: HubDataset, revision: str | None) -> tuple[str, Card]:
    """The commit, and the card at that commit."""
    from huggingface_hub import HfApi

    options = source.storage_options or {}
    api = HfApi(endpoint=options.get("endpoint"), token=options.get("token"))
    info = Retries(f"the Hub dataset {dataset.name}", source.retry_seconds).attempt(
        lambda: api.dataset_info(dataset.name, revision=revision, timeout=min(30.0, source.retry_seconds))
    )
    return str(info.sha), Card.of(dataset.name, info.card_data)
