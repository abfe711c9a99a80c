"""Adapters through the real launcher, on two shards with fewer slots than adapters."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from urllib.error import HTTPError

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests import clients
from tests.adapters import stock_adapted, tiny_adapter
from tests.checkpoints import stock_model, tiny_checkpoint
from tests.server import launch

pytestmark = pytest.mark.long

PROMPT = ("The tide tables for March, read aloud. " * 6)[:200]


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("lora")
    model = tiny_checkpoint("gpt2", root / "model")
    for seed, name in enumerate(["listed", "directory/b", "directory/c", "directory/team/d", "outside"]):
        tiny_adapter(model, root / name, seed=seed, target_modules=["attn.c_attn", "attn.c_proj"])
    tiny_adapter(model, root / "directory/team/mlp", seed=7, lora_alpha=3, target_modules=["attn.c_attn", "c_fc"])
    tiny_adapter(model, root / "directory/team/wide", rank=8, target_modules=["attn.c_attn"])
    shutil.copytree(root / "listed", root / "directory/broken")
    (root / "directory/broken/adapter_model.safetensors").write_bytes(b"cut short")
    return root


@pytest.fixture(scope="module")
def server(root):
    flags = ("--lora-adapters", f"a={root / 'listed'}", "--lora-adapter-dir", root / "directory")
    with launch(root / "model", *flags, "--max-loaded-adapters", 2, "--num-shard", 2) as server:
        yield server


def generate(server, adapter, count=8):
    reply = server.generate(PROMPT, max_new_tokens=count, adapter_id=adapter, ignore_eos_token=True)
    return [(token["id"], token["logprob"]) for token in reply["details"]["tokens"]]


def refusal(server, adapter):
    with pytest.raises(HTTPError) as caught:
        generate(server, adapter)
    return caught.value.code, json.load(caught.value)["error"]


def test_the_prefix_cache_keeps_adapters_apart(server, root):
    prompt = [token["id"] for token in server.post("/tokenize", {"inputs": PROMPT})]
    paths = {"a": root / "listed", "b": root / "directory/b"}
    models = {name: stock_adapted(root / "model", path) for name, path in paths.items()} | {
        None: stock_model(root / "model")
    }

    for name in ("a", "b", None, "a"):
        ids, logprobs = zip(*generate(server, name), strict=True)

        with torch.no_grad():
            expected = models[name](torch.tensor([[*prompt, *ids[:-1]]])).logits[0, -len(ids) :].log_softmax(1).max(1)
        assert list(ids) == expected.indices.tolist()
        assert logprobs == pytest.approx(expected.values.tolist(), abs=1e-3)
    again = server.post("/v1/completions", {"model": "a", "prompt": PROMPT, "max_tokens": 1})
    assert again["model"] == "a"
    assert again["usage"]["prompt_tokens_details"]["cached_tokens"] > 150, "the cache was not tested"


def test_loraxs_client_merges_adapters_as_lorax_does(server, root):
    def ask(url, prompt):
        import pytest
        from lorax import Client
        from lorax.errors import ValidationError

        def generate(ids, weights):
            merged = {"ids": ids, "weights": weights, "merge_strategy": "linear", "density": 0.2}
            reply = Client(url).generate(prompt, merged_adapters=merged, max_new_tokens=8, ignore_eos_token=True)
            return [(token.id, token.logprob) for token in reply.details.tokens]

        with pytest.raises(ValidationError, match="one rank"):
            generate(["a", "team/wide"], [1, 1])
        with pytest.raises(ValidationError, match="finite"):
            generate(["a", "b"], [1e300, 1])
        generate(["a", "team/mlp"], [1, 1])  # Its blocks in the prefix cache must not serve other weights.
        return generate(["a", "team/mlp"], [0.5, -1.5])

    ids, logprobs = zip(*clients.run(ask, server.url, PROMPT), strict=True)

    # LoRAX adds up the tensors of the files, and keeps the first config with the modules of all.
    merged = tiny_adapter(root / "model", root / "merged", target_modules=["attn.c_attn", "attn.c_proj", "c_fc"])
    first, second = (load_file(root / name / "adapter_model.safetensors") for name in ("listed", "directory/team/mlp"))
    sums = {name: 0.5 * first.get(name, 0) - 1.5 * second.get(name, 0) for name in first | second}
    save_file(sums, merged / "adapter_model.safetensors")
    prompt = [token["id"] for token in server.post("/tokenize", {"inputs": PROMPT})]
    with torch.no_grad():
        logits = stock_adapted(root / "model", merged)(torch.tensor([[*prompt, *ids[:-1]]])).logits
    expected = logits[0, -len(ids) :].log_softmax(1).max(1)
    assert list(ids) == expected.indices.tolist()
    assert logprobs == pytest.approx(expected.values.tolist(), abs=1e-3)


@pytest.mark.parametrize(
    ("name", "cause"), [("aa", "not known"), ("../outside", "not known"), ("broken", "cannot be read")]
)
def test_an_unknown_or_broken_adapter_is_refused_by_name(server, name, cause):
    status, message = refusal(server, name)

    assert status == 422
    assert repr(name) in message and cause in message


def test_answers_keep_their_bits_while_adapters_are_evicted_and_refused_around_them(server):
    names = ["a", "b", "c", "team/d", None]
    alone = {name: generate(server, name, 16) for name in names}
    assert len({tuple(answer) for answer in alone.values()}) == len(names)

    def ask(name):
        return refusal(server, name)[0] == 422 if name == "broken" else generate(server, name, 16) == alone[name]

    with ThreadPoolExecutor(8) as clients:
        assert all(clients.map(ask, [*names, "broken"] * 4))


def test_adapters_are_listed_as_models(server):
    assert [model["id"] for model in server.get("/v1/models")["data"]][1:] == ["a", "b", "broken", "c"]
