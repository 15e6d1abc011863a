"""What each release added to the API. Never change a release's entries.

A name follows its module, if that is not `streampack` itself. Its value is a function with the released arguments.
"""

import signal

# fmt: off
SIGNATURES_0_1 = {
    "PackedDataset": lambda source, tokenizer, block_size=1024, *, text="text", objective="clm", packing="concat",
        isolate=None, first_position=0, separator=None, shuffle=True, seed=0, epochs=1, buffer_bytes=8 << 20,
        extras=(), engine="auto", lanes=None, rank=None, world_size=None: ...,
    "PackedDataset.state_dict": lambda self: ...,
    "PackedDataset.load_state_dict": lambda self, state: ...,
    "PackedDataset.set_epoch": lambda self, epoch: ...,
    "PackedDataset.estimate": lambda self, *, full=False: ...,
    "PackedDataset.locate": lambda self, document_id: ...,
    "PackedLoader": lambda dataset, batch_size, *, threads=None, device=None, pin_memory=False, steps=None,
        evaluation=False, peer_timeout=30: ...,
    "PackedLoader.state_dict": lambda self: ...,
    "PackedLoader.load_state_dict": lambda self, state: ...,
    "PackedLoader.set_epoch": lambda self, epoch: ...,
    "PackedLoader.close": lambda self: ...,
    "Source": lambda data, *, weight=None, name=None, text=None, format=None, sample_by=None, encoding=None,
        on_error="raise", sequential=False, storage_options=None, max_row_bytes=256 << 20,
        open_files=None, retry_seconds=300: ...,
    "Source.from_hub": lambda name, config=None, split="train", *, revision=None: ...,
    "CausalLM": lambda shift=False: ...,
    "MaskedLM": lambda probability=0.15, whole_word=False, *, mask_share=0.8, random_share=0.1,
        max_predictions=None: ...,
    "SentencePairs": lambda probability=0.15, whole_word=False, *, mask_share=0.8, random_share=0.1,
        max_predictions=None, sentences=None, short_probability=0.1, random_next_probability=0.5: ...,
    "Estimate": lambda tokens, error, blocks, documents, bytes: ...,
    "Estimate.steps": lambda self, global_batch_size: ...,
    "Location": lambda source, file, row, start: ...,
    "SourceStats": lambda documents=0, bytes=0, tokens=0, passes=0: ...,
    "guard_loss": lambda loss, batch: ...,
    "Preemption": lambda time_limit=None, *, signals=(signal.SIGTERM, signal.SIGUSR1): ...,
    "Preemption.should_stop": lambda self: ...,
    "integrations.trainer:PackedTrainer": lambda *, time_limit=None: ...,
    "integrations.trainer:PackedTrainerMixin": lambda *, time_limit=None: ...,
    "integrations.trainer:PackedTrainer.train": lambda self, resume_from_checkpoint=None: ...,
    "integrations.trainer:last_complete_checkpoint": lambda output_dir: ...,
    "integrations.lightning:SaveOnPreemption": lambda path, time_limit=None: ...,
    "integrations.isolation:check_isolation": lambda model, dataset, batch_size=2: ...,
}
SIGNATURES_0_2 = {
    "PackedDataset": lambda source, tokenizer, *, processor=None, mask_dtype=None, skip_repetition=False,
        allow_changes=False: ...,
    "PackedDataset.split": lambda self, *, validation: ...,
    "PackedDataset.by_source": lambda self: ...,
    "PackedDataset.peek": lambda self, state, step, global_batch_size: ...,
    "PackedLoader": lambda dataset, batch_size, *, processes=0: ...,
    "PackedLoader.estimate_batches": lambda self: ...,
    "PackedLoader.progress": lambda self: ...,
    "PackedLoader.metrics": lambda self: ...,
    "PackedLoader.skip": lambda self, batches: ...,
    "Source": lambda data, *, epochs=None, exclude=(), split=None, processor=None, delimiter=None, field=None,
        csv_options=None, max_characters=None: ...,
    "SpanCorruption": lambda noise_density=0.15, mean_span_length=3.0: ...,
    "Chat": lambda *, train="assistant", template=None, template_kwargs=None, too_long="split": ...,
    "Completion": lambda *, too_long="split": ...,
    "FillInMiddle": lambda rate=0.5, spm_rate=0.5, *, sentinels=None: ...,
    "TokenIds": lambda: ...,
    "Estimate.repeats": lambda self, tokens: ...,
    "SourceProgress": lambda tokens, epochs: ...,
    "Step.locate": lambda self, document_id: ...,
    "evaluate": lambda model, dataset, batch_size=8: ...,
    "integrations.trainer:PackedTrainer": lambda *, skip_steps=(), processes=0: ...,
    "integrations.trainer:PackedTrainerMixin": lambda *, skip_steps=(), processes=0: ...,
    "integrations.trainer:PackedTrainerMixin.prepare_batch": lambda self, batch: ...,
    "integrations.lightning:LogData": lambda: ...,
}
# fmt: on
FIELDS_0_1 = {
    "Source": "data weight name text format sample_by encoding on_error sequential storage_options "
    "max_row_bytes open_files retry_seconds",
    "CausalLM": "shift",
    "MaskedLM": "probability whole_word mask_share random_share max_predictions",
    "SentencePairs": "probability whole_word mask_share random_share max_predictions sentences short_probability "
    "random_next_probability",
    "Estimate": "tokens error blocks documents bytes",
    "Location": "source file row start",
    "SourceStats": "documents bytes tokens passes",
    "Stats": "blocks tokens targets padding documents bytes skipped_rows bad_rows repaired_rows inexact_cuts "
    "dropped_tokens wait_seconds sources",
}
FIELDS_0_2 = {
    "Source": "epochs exclude split processor delimiter field csv_options max_characters",
    "SpanCorruption": "noise_density mean_span_length",
    "Estimate": "targets sources",
    "SourceProgress": "tokens epochs",
    "SourceStats": "targets",
    "Stats": "repeated_tokens damaged_files dropped_documents truncated_documents blocks_without_targets "
    "repetitive_blocks skipped_blocks",
    "Step": "batch",
}


def by_release(releases):
    return {(release, name): value for release, own in releases.items() for name, value in own.items()}


SIGNATURES = by_release({"0.1": SIGNATURES_0_1, "0.2": SIGNATURES_0_2})
FIELDS = by_release({"0.1": FIELDS_0_1, "0.2": FIELDS_0_2})
