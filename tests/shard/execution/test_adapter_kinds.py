"""Adapters that are more than plain LoRA on linear layers, as peft saves them and against peft."""

import gc
import weakref
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers

from shardline_proto.v1 import generate_pb2 as pb
from shardline_shard.server.memory_plan import saved_module_bytes
from tests import vision_families
from tests.adapters import stock_adapted, trained_adapter
from tests.checkpoints import copied_checkpoint, edit_tensors, shared_checkpoint, stock_model
from tests.embedders import tiny_embedder
from tests.harness import Shards, request
from tests.vision import encoded, image_prompt, markup, picture, stock_inputs, stock_processor, tiny_vision_checkpoint

PROMPT = [10, 200, 11, 12, 130, 13] * 4
TRAINED = [11, 200, 130]
LAYERS = ["q_proj", "v_proj", "o_proj", "down_proj"]
TABLES = ["embed_tokens", "lm_head"]
KINDS = {
    "dora": {"target_modules": "all-linear", "use_dora": True},
    "saved tables": {"target_modules": LAYERS, "modules_to_save": TABLES},
    "saved head": {"target_modules": LAYERS, "modules_to_save": ["lm_head"]},
    "saved and tied": {"target_modules": LAYERS, "modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
    "saved layers": {"target_modules": ["q_proj"], "modules_to_save": ["k_proj", "down_proj", "input_layernorm"]},
    "saved final norm": {"target_modules": ["q_proj"], "modules_to_save": ["model.norm"]},
    "head": {"target_modules": ["lm_head"]},
    "tables": {"target_modules": ["q_proj", *TABLES]},
    "tied tables": {"target_modules": TABLES, "ensure_weight_tying": True},
    "dora on tables": {"target_modules": TABLES, "use_dora": True},
    "tokens": {"target_modules": LAYERS, "trainable_token_indices": TRAINED},
    "tokens by table": {"target_modules": LAYERS, "trainable_token_indices": {TABLES[0]: TRAINED, TABLES[1]: [12]}},
    "biases": {"target_modules": LAYERS, "bias": "all", "lora_bias": True},
}
BY_FAMILY = {
    "llama": KINDS,
    "qwen2": KINDS,  # tied, and with biases
    "gemma2": {name: KINDS[name] for name in ("saved layers", "tokens", "dora on tables")},  # scaled and capped
    "gpt2": {
        "dora": {"target_modules": "all-linear", "use_dora": True, "bias": "all"},
        "saved": {"target_modules": ["c_attn", "wte"], "modules_to_save": ["c_fc", "ln_f"]},
    },
    "olmo2": {name: KINDS[name] for name in ("dora", "saved tables", "tables", "tokens")},  # in the paged lane
    "mixtral": {"saved router": {"target_modules": ["q_proj"], "modules_to_save": ["gate"]}},
    "deepseek_v3": {"dora": {"target_modules": ["kv_b_proj", "q_b_proj", "kv_a_proj_with_mqa"], "use_dora": True}},
    "glm_moe_dsa": {"indexer": {"target_modules": ["wq_b", "wk", "weights_proj", "kv_b_proj", "o_proj"]}},
    "deepseek_v4": {
        "attention": {"target_modules": ["q_a_proj", "q_b_proj", "kv_proj", "weights_proj", "o_b_proj", "lm_head"]},
        "dora": {"target_modules": ["q_a_proj"], "modules_to_save": ["input_layernorm"], "use_dora": True},
    },
    "qwen4_exp_text": {
        "all": {"target_modules": "all-linear"},
        "last connection": {"target_modules": ["hyper_connection_mixer.input_mix_weight_up"]},
    },
}


@torch.no_grad()
def scores(model, token_ids):
    logprobs = model(input_ids=torch.tensor([token_ids])).logits[0, :-1].log_softmax(1)
    return logprobs[range(len(logprobs)), token_ids[1:]].tolist()


def write_adapters(path, directory, kinds):
    for seed, (name, config) in enumerate(kinds.items()):
        trained_adapter(stock_model(path), directory / name, seed=seed, **config)
    return [directory / name for name in kinds]


def answers_of(path, adapters, together=True, **settings):
    """The base model's answer, and then each adapter's."""
    requests = [request(PROMPT, 6, prefill=True, adapter_slot=slot) for slot in range(len(adapters) + 1)]
    with Shards(path, max_loaded_adapters=len(adapters), max_lora_rank=96, **settings) as shards:
        for slot, adapter in enumerate(adapters, 1):
            shards.load_adapter(slot, adapter)
        if together:
            return shards.generate(requests, 16)
        return [answer for each in requests for answer in shards.generate([each])]


@pytest.mark.parametrize(
    "family", [family if family == "qwen2" else pytest.param(family, marks=pytest.mark.long) for family in BY_FAMILY]
)
def test_each_kind_agrees_with_peft_and_has_the_same_bits_alone_with_drafts_and_on_two_shards(family, tmp_path):
    path = shared_checkpoint(family)
    adapters = write_adapters(path, tmp_path, BY_FAMILY[family])

    base, *answers = together = answers_of(path, adapters)

    for adapter, answer in zip(adapters, answers, strict=True):
        expected = scores(stock_adapted(path, adapter), PROMPT + answer.ids)
        assert answer.prefill_logprobs + answer.logprobs == pytest.approx(expected, abs=1e-3), adapter.name
        assert answer.prefill_logprobs != pytest.approx(base.prefill_logprobs, abs=0.01), adapter.name
    if family == "olmo2":  # The paged lane promises no bits.
        return
    with Shards(path) as plain:
        assert plain.generate([request(PROMPT, 6, prefill=True)])[0].content == base.content
    if family == "qwen4_exp_text":  # A recurrent model cannot be a draft model.
        alone = answers_of(path, adapters, together=False)
    else:
        alone = answers_of(path, adapters, together=False, speculate=3, draft_model_path=str(path))
        assert sum(answer.drafts_accepted for answer in alone) > 0
    assert [answer.content for answer in alone] == [answer.content for answer in together]
    sharded = answers_of(path, adapters, ranks=2)
    assert [answer.content for answer in sharded] == [answer.content for answer in together]


def test_a_step_with_saved_norms_is_replayed_and_follows_the_adapters_in_the_slots(tmp_path, monkeypatch):
    path = shared_checkpoint("llama")
    norms, final_norm, plain = write_adapters(
        path, tmp_path, {name: KINDS[name] for name in ("saved layers", "saved final norm", "head")}
    )
    requests = [request(PROMPT[:2], 4, adapter_slot=slot) for slot in range(3)]

    def answers(shards, *adapters):
        for slot, adapter in enumerate(adapters, 1):
            shards.load_adapter(slot, adapter)
        return [answer.content for answer in shards.generate(requests)]

    with Shards(path, max_loaded_adapters=2, max_lora_rank=96) as shards:
        expected = answers(shards, plain, final_norm)
    with Shards(path, max_loaded_adapters=2, max_lora_rank=96) as shards:
        assert answers(shards, norms, plain) != expected
        monkeypatch.setattr(shards.engines[0].runner.model, "forward", None)  # Only graphs can run now.
        assert answers(shards, plain, final_norm) == expected


def test_the_cache_leaves_room_for_the_saved_modules_of_listed_adapters(tmp_path):
    path = shared_checkpoint("llama")
    adapters = write_adapters(path, tmp_path, {name: KINDS[name] for name in ("saved head", "saved tables", "dora")})
    listed = {adapter.name: str(adapter) for adapter in [*adapters, tmp_path / "missing"]}
    table_bytes = stock_model(path).lm_head.weight.nbytes

    for slots, tables in [(1, 2), (4, 3)]:
        settings = SimpleNamespace(lora_adapters=listed, max_loaded_adapters=slots)
        assert saved_module_bytes(settings, itemsize=4) == tables * table_bytes


def test_saved_modules_beyond_their_room_are_refused_until_others_leave(tmp_path):
    path = shared_checkpoint("llama")
    saved, plain = write_adapters(path, tmp_path, {name: KINDS[name] for name in ("saved head", "dora")})

    with Shards(path, max_loaded_adapters=2) as shards:
        shards.adapters[0].room = 1.5 * stock_model(path).lm_head.weight.nbytes
        shards.load_adapter(1, saved)
        with pytest.raises(ValueError, match="saved modules need"):
            shards.load_adapter(2, saved)
        shards.load_adapter(1, saved)
        shards.load_adapter(1, plain)
        shards.load_adapter(2, saved)


def test_each_kind_applies_on_top_of_int8_weights(tmp_path):
    path = shared_checkpoint("qwen2")
    adapters = write_adapters(path, tmp_path, {name: KINDS[name] for name in ("dora", "saved layers", "tables")})

    base, *answers = answers_of(path, adapters, quantize="int8")

    for adapter, answer in zip(adapters, answers, strict=True):
        expected = np.array(scores(stock_adapted(path, adapter), PROMPT))
        assert 4 * np.abs(answer.prefill_logprobs - expected).mean() < np.abs(base.prefill_logprobs - expected).mean()


def test_a_base_weight_beside_an_update_replaces_both_tied_tables_if_it_differs(tmp_path):
    path = shared_checkpoint("qwen2")
    other = stock_model(path)
    other.lm_head.weight.data[TRAINED] *= -1
    trained_adapter(other, tmp_path / "differs", **KINDS["head"])
    trained_adapter(stock_model(path), tmp_path / "same", **KINDS["head"])

    with Shards(path, max_loaded_adapters=2) as shards:
        shards.load_adapter(1, tmp_path / "differs")
        shards.load_adapter(2, tmp_path / "same")
        (answer,) = shards.generate([request(PROMPT, 0, prefill=True, adapter_slot=1)])
        layers = shards.engines[0].runner.model.adapter_layers
        assert (layers[2].embedding, layers[2].head.weight) == (None, None)

        saved_head = weakref.ref(layers[1].head.bank.up)
        shards.load_adapter(1, tmp_path / "same")
        gc.collect()
        assert saved_head() is None
    assert answer.prefill_logprobs == pytest.approx(scores(stock_adapted(path, tmp_path / "differs"), PROMPT), abs=1e-3)


def test_dora_is_refused_once_the_checkpoint_has_changed_and_in_a_merge(tmp_path):
    path = copied_checkpoint("llama", tmp_path / "model")
    (dora,) = write_adapters(path, tmp_path, {"dora": KINDS["dora"]})

    with Shards(path, max_loaded_adapters=1) as shards:
        with pytest.raises(ValueError, match="only plain LoRA can be merged"):
            shards.adapters[0].load(1, "both", [(dora, 1), (dora, 0.5)])
        edit_tensors(path, lambda tensors: {name: 2 * tensor for name, tensor in tensors.items()})
        with pytest.raises(ValueError, match="the checkpoint's files have changed"):
            shards.load_adapter(1, dora)


def test_layers_in_a_vision_tower_agree_with_peft_and_leave_other_requests_alone(tmp_path):
    path, file = tiny_vision_checkpoint(tmp_path / "model"), encoded(picture())
    kinds = {
        "plain": {"target_modules": ["q_proj", "v_proj"]},
        "dora": {"target_modules": ["fc1", "patch_embedding", "position_embedding"], "use_dora": True},
        "saved": {"target_modules": ["out_proj"], "bias": "all", "modules_to_save": ["connector", "post_layernorm"]},
    }
    inputs, expected = stock_inputs(stock_processor(path), "See <image> here", [file]), []
    for name, config in kinds.items():
        adapted = trained_adapter(
            transformers.AutoModelForImageTextToText.from_pretrained(path), tmp_path / name, **config
        )
        expected.append(adapted(**inputs).logits[0, -1].log_softmax(0).topk(5).values.tolist())
    prompt = image_prompt(path, f"See {markup(file)} here")
    requests = [request(prompt.token_ids, 1, top_n=5, media=prompt.media, adapter_slot=slot) for slot in range(4)]

    with Shards(path, ranks=2, max_loaded_adapters=3) as shards:
        (before,) = shards.generate(requests[:1])
        for slot, name in enumerate(kinds, 1):
            shards.load_adapter(slot, tmp_path / name)
        base, *answers = shards.generate(requests)

    assert base.content == before.content
    for name, answer, logprobs in zip(kinds, answers, expected, strict=True):
        assert [logprob for _, logprob in answer.top[0]] == pytest.approx(logprobs, abs=1e-3), name
        assert answer.logprobs != pytest.approx(base.logprobs, abs=1e-2), name


@pytest.mark.long
@pytest.mark.parametrize("family", ["qwen3-vl", "gemma3", "gemma4-e", "gemma4-12b", "mistral3"])
def test_dora_on_all_linear_layers_of_each_kind_of_tower(family, tmp_path):
    path, file = vision_families.tiny_family(family, tmp_path / "model"), encoded(picture())
    model = transformers.AutoModelForImageTextToText.from_pretrained(path, attn_implementation="eager")
    adapted = trained_adapter(model, tmp_path / "adapter", target_modules="all-linear", use_dora=True)
    inputs = vision_families.stock_inputs(family, path, "See {} here", [file])
    prompt = image_prompt(path, f"See {markup(file)} here")
    spans = [
        pb.Span(start=each.start, length=each.length) for each in prompt.media if family in ("gemma3", "gemma4-12b")
    ]

    with Shards(path, max_loaded_adapters=1) as shards:
        shards.load_adapter(1, tmp_path / "adapter")
        (answer,) = shards.generate([request(prompt.token_ids, 1, media=prompt.media, spans=spans, adapter_slot=1)])

    expected = vision_families.stock_logprobs(path, inputs, answer.ids, adapted)[-1, answer.ids[0]]
    assert answer.logprobs[0] == pytest.approx(float(expected), abs=1e-3)


@pytest.mark.parametrize(("family", "targets"), [("bert", ["dense", "word_embeddings"]), ("qwen3", ["q_proj"])])
def test_a_classifier_gets_the_head_that_was_trained_with_its_adapter(family, targets, tmp_path):
    stock = tiny_embedder(family, tmp_path / "model", reranks=True)
    token_ids = torch.tensor([PROMPT])
    expected = [stock(input_ids=token_ids).logits.item()]
    adapted = trained_adapter(stock, tmp_path / "adapter", task_type="SEQ_CLS", target_modules=targets)
    expected.append(adapted(input_ids=token_ids).logits.item())

    with Shards(tmp_path / "model", max_loaded_adapters=1) as shards:
        shards.load_adapter(1, tmp_path / "adapter")
        spans = [pb.Span(length=len(PROMPT))] * shards.info.pooler.whole_inputs
        answers = shards.generate(
            [request(PROMPT, 0, pooling=pb.Pooling(), spans=spans, adapter_slot=s) for s in (0, 1)]
        )

    logits = [np.frombuffer(answer.generations[-1].vector, "<f4").item() for answer in answers]
    assert logits == pytest.approx(expected, abs=1e-3) != expected[::-1]
