"""Draft models, Medusa heads and prediction heads for tiny checkpoints."""

import json
import shutil

import torch
from safetensors.torch import load_file, save_file
from torch.nn import functional

from shardline_shard.speculation.mtp import MtpSpeculator
from tests.checkpoints import edit_tensors


def nearby_model(checkpoint, directory):
    """A copy with slightly disturbed weights, which agrees with the original often and not always."""
    shutil.copytree(checkpoint, directory)
    generator = torch.Generator().manual_seed(0)
    tensors = {
        name: (tensor * (1 + 0.03 * torch.randn(tensor.shape, generator=generator))).to(tensor.dtype)
        for name, tensor in load_file(checkpoint / "model.safetensors").items()
    }
    save_file(tensors, directory / "model.safetensors", {"format": "pt"})
    return directory


def write_medusa(directory, checkpoint, heads):
    """Lay out heads, each a residual block's weight and bias and perhaps an output matrix, as TGI expects them."""
    directory.mkdir()
    config = {"base_model_name_or_path": str(checkpoint), "medusa_num_heads": len(heads), "medusa_num_layers": 1}
    (directory / "config.json").write_text(json.dumps(config))
    tensors = {
        f"{index}.{name}": tensor.contiguous().clone()
        for index, head in enumerate(heads)
        for name, tensor in zip(["0.linear.weight", "0.linear.bias", "1.weight"], head, strict=False)
    }
    save_file(tensors, directory / "medusa_lm_head.safetensors")
    return directory


def fit_medusa(checkpoint, directory, runs, vocabulary, count=3):
    """Fit heads by least squares to `runs`: pairs of hidden states and the tokens that they chose."""
    generator = torch.Generator().manual_seed(0)
    width = runs[0][0].shape[1]
    heads = []
    for ahead in range(1, count + 1):
        weight, bias = 0.1 * torch.randn(width, width, generator=generator), torch.randn(width, generator=generator)
        hidden = torch.cat([states[:-ahead] for states, _ in runs])
        targets = functional.one_hot(torch.tensor([t for _, tokens in runs for t in tokens[ahead:]]), vocabulary)
        features = hidden + functional.silu(hidden @ weight.T + bias)
        heads.append((weight, bias, (torch.linalg.pinv(features.double()) @ (50.0 * targets).double()).T.float()))
    return write_medusa(directory, checkpoint, heads)


def constant_medusa(checkpoint, directory, token, count=3):
    """Heads that always guess `token`."""
    config = json.loads((checkpoint / "config.json").read_text())
    width = config["hidden_size"]
    output = torch.zeros(config["vocab_size"], width)
    output[token] = 1
    return write_medusa(directory, checkpoint, [(torch.zeros(width, width), torch.full([width], 9.0), output)] * count)


def stream_head(tensors, like, width, generator):
    """DeepSeek V4's head, which transformers does not have. Layer `like` must have only a sliding window."""
    head = {f"{name}.weight": 0.5 + torch.rand(width, generator=generator) for name in ("enorm", "hnorm", "norm")}
    for name in ("e_proj", "h_proj"):
        head[f"{name}.weight"] = torch.randn(width, width, generator=generator) * width**-0.5
    for name, tensor in tensors.items():
        if f"layers.{like}." in name:
            head[name.partition(f"layers.{like}.")[2]] = tensor.roll(1, dims=-1)
        elif "hc_head" in name:
            head[f"hc_head_{name.rpartition('_')[2]}"] = tensor.roll(1, dims=-1)
    return {f"mtp.0.{name}": tensor for name, tensor in head.items()}


def qwen4_head(tensors, like, config, generator):
    width = config["hidden_size"]
    head = {"pre_fc_norm_embedding.weight": torch.rand(width, generator=generator)}
    head["pre_fc_norm_hidden.weight"] = torch.rand(config["hc_count"] * width, generator=generator)
    for name in ("fc_embedding", "fc_hidden"):
        head[f"{name}.weight"] = torch.randn(width, width, generator=generator) * width**-0.5
    for name, tensor in tensors.items():
        if f"layers.{like}." in name:
            head["layers.0." + name.partition(f"layers.{like}.")[2]] = tensor.roll(1, dims=-1)
        elif "hyper_connection_mixer" in name:
            head[name[name.index("hyper_connection_mixer") :]] = tensor.roll(1, dims=-1)
    return {f"mtp.{name}": tensor for name, tensor in head.items()}


def add_prediction_head(checkpoint, like):
    """Add a head in the layout that the family publishes. Its layer is a shuffled copy of layer `like`."""
    config = json.loads((checkpoint / "config.json").read_text())
    width, generator = config["hidden_size"], torch.Generator().manual_seed(0)
    layer = f"model.layers.{config['num_hidden_layers']}"
    modules = [f"{layer}.{name}" for name in ("eh_proj", "enorm", "hnorm", "shared_head.norm")]
    if config["model_type"].startswith("qwen"):
        layer, modules = "mtp.layers.0", ["mtp.fc", "mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden", "mtp.norm"]

    if config["model_type"] == "deepseek_v4":
        edit_tensors(checkpoint, lambda tensors: tensors | stream_head(tensors, like, width, generator))
        return checkpoint

    if config["model_type"].startswith("qwen4"):
        edit_tensors(checkpoint, lambda tensors: tensors | qwen4_head(tensors, like, config, generator))
        return checkpoint

    def add(tensors):
        head = {f"{module}.weight": 0.5 + torch.rand(width, generator=generator) for module in modules[1:]}
        head[f"{modules[0]}.weight"] = torch.randn(width, 2 * width, generator=generator) * width**-0.5
        for name, tensor in tensors.items():
            if name.startswith(f"model.layers.{like}."):
                head[name.replace(f"model.layers.{like}", layer)] = tensor.roll(1, dims=-1)
        return tensors | {name: tensor.to(tensors["model.norm.weight"].dtype) for name, tensor in head.items()}

    edit_tensors(checkpoint, add)
    return checkpoint


def record_drafts(monkeypatch, kind=MtpSpeculator):
    """Return a list that gets a sequence's tokens and its drafts, whenever those of this kind are verified."""
    drafted, observe = [], kind.observe

    def recording_observe(self, sequence, drafts, tokens):
        if drafts:
            drafted.append((list(sequence.tokens[: -len(tokens)]), drafts))
        observe(self, sequence, drafts, tokens)

    monkeypatch.setattr(kind, "observe", recording_observe)
    return drafted
