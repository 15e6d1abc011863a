"""A plain loop keeps documents apart in a model with its default config, or it stops in its first step."""

import copy
from itertools import pairwise

import pytest
import torch
import transformers
from support import ROBERTA, needs, pretrained, prose
from torch.nn.modules import module
from torch.utils.data import DataLoader

from streampack import PackedDataset, PackedLoader, StreamPackError

pytestmark = needs("transformers", "5")

SHORT = [" ".join(line.split()[: 1 + number % 5]) for number, line in enumerate(prose()[:30])]
MASKED = ("bert", "roberta", "modernbert")


def model_of(kind, tokenizer, attention=None, **options):
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "vocab_size": len(tokenizer)}
    sizes |= {"intermediate_size": 16, "num_key_value_heads": 2, "pad_token_id": 1, "initializer_range": 0.3}
    auto = transformers.AutoModelForMaskedLM if kind in MASKED else transformers.AutoModelForCausalLM
    config = transformers.AutoConfig.for_model(kind, **sizes | options)
    return auto.from_config(config, attn_implementation=attention).eval()


def dataset_for(kind, tokenizer, isolate="positions", **options):
    objective = "mlm" if kind in MASKED else "clm"
    return PackedDataset(
        SHORT.copy, tokenizer, 32, objective=objective, isolate=isolate, engine="tokenizers", **options
    )


def assert_apart(model, batch, logits=None):
    """The oracle is the model on each document alone, with the positions that it gives by itself."""
    logits, count = model(**batch).logits if logits is None else logits, 0
    for row, (ids, positions) in enumerate(zip(batch["input_ids"], batch["position_ids"], strict=True)):
        for start, end in pairwise([*(positions == positions[0]).nonzero().flatten().tolist(), len(ids)]):
            if ids[start] != model.config.pad_token_id:
                alone, count = model(ids[None, start:end]).logits[0], count + 1
                torch.testing.assert_close(logits[row, start:end], alone, atol=1e-4, rtol=1e-4)
    assert count > 2 * len(logits)


@pytest.mark.parametrize("kind", ["gpt2", "llama", "qwen2", "gpt_neox"])
def test_a_causal_model_with_its_cache_on(small, kind):
    model = model_of(kind, small)
    assert model.config.use_cache
    assert_apart(model, next(iter(PackedLoader(dataset_for(kind, small, "flash"), 2))))
    for loader in [
        PackedLoader(dataset_for(kind, small), 2),
        DataLoader(dataset_for(kind, small), 2, num_workers=int(kind == "gpt2")),
    ]:
        assert_apart(model, {name: value.to("cpu") for name, value in next(iter(loader)).items()})


def test_a_compiled_model_is_compiled_once_and_checked_too(small):
    def counting(graph, inputs):
        graphs.append(graph)
        return graph

    model, graphs = model_of("llama", small, num_hidden_layers=1), []
    compiled = torch.compile(model, backend=counting, fullgraph=True)
    for batch in list(PackedLoader(dataset_for("llama", small), 2))[:2]:
        assert_apart(model, batch, compiled(**batch).logits)
    assert len(graphs) == 1
    model.config._attn_implementation, compiled.forward = "flash_attention_2", lambda **batch: None
    with pytest.raises(StreamPackError, match="isolate='flash'"):
        compiled(**next(iter(PackedLoader(dataset_for("llama", small), 2))))


@pytest.mark.parametrize("isolate", ["positions", "mask"])
def test_robertas_tokenizer_gives_robertas_positions(isolate, bert):
    roberta = pretrained(ROBERTA)
    assert_apart(model_of("roberta", roberta), next(iter(PackedLoader(dataset_for("roberta", roberta, isolate), 2))))
    for kind, tokenizer in (("bert", bert), ("gpt2", roberta))[: 2 * (isolate == "mask")]:
        assert next(iter(dataset_for(kind, tokenizer)))["position_ids"][0] == 0


@pytest.mark.parametrize(
    ("kind", "config", "isolate", "message", "remedy"),
    [
        ("modernbert", {}, "positions", "isolate='mask'", {"isolate": "mask"}),
        ("modernbert", {"local_attention": 8}, "mask", "packing='none' without", {"isolate": None, "packing": "none"}),
        ("mistral", {"sliding_window": 8}, "mask", "isolate='positions'", {"isolate": "positions"}),
        ("roberta", {}, "mask", "first_position=2", {"isolate": "mask", "first_position": 2}),
    ],
)
def test_a_model_that_cannot_heed_the_form_stops_in_its_first_call(small, kind, config, isolate, message, remedy):
    model = model_of(kind, small, **config).train()
    wrapped = torch.nn.Module()
    wrapped.inner, wrapped.forward = model, lambda batch: model(**batch).loss
    with pytest.raises(StreamPackError, match=message):
        wrapped(next(iter(PackedLoader(dataset_for(kind, small, isolate), 2))))
    batch = next(iter(PackedLoader(dataset_for(kind, small, **remedy), 2)))
    wrapped(batch).backward()
    assert model.training and model.get_input_embeddings().weight.grad.any()
    if remedy["isolate"] and kind != "roberta":
        assert_apart(model.eval(), batch)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda batch: batch | {"attention_mask": torch.ones_like(batch["input_ids"])}, "Leave that mask out"),
        (lambda batch: {name: batch[name] for name in ("input_ids", "position_ids")}, "the batch's use_cache"),
    ],
)
def test_a_loop_that_spoils_the_batch_is_stopped(small, change, message):
    model, loader = model_of("gpt2", small), DataLoader(dataset_for("gpt2", small), 2, num_workers=1)
    with pytest.raises(StreamPackError, match=message):
        model(**change(next(iter(loader))))


def test_the_check_leaves_nothing_behind_and_spares_other_calls(small):
    model, stranger = model_of("gpt2", small).train(), model_of("modernbert", small)
    dataset = dataset_for("gpt2", small)
    stranger(torch.ones(1, 32, dtype=torch.int64))
    batch, twin, losses = next(iter(PackedLoader(dataset, 2))), copy.deepcopy(model), []
    for each in (model, twin):  # only the first is checked, which must draw no random number
        torch.manual_seed(0)
        losses.append((each(**batch).loss.item(), torch.rand(1).item()))
    assert losses[0] == losses[1]
    assert not (module._global_forward_pre_hooks or model._forward_hooks or stranger._forward_hooks)
