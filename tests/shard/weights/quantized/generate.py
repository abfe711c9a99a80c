"""Writes the checkpoints in this directory, with the code of each format's makers and none of ours.

Each file holds the linear layers of one tiny Llama, packed by the makers, and `expected`: the logprobs of PROMPT
that transformers gives with the matrices that the makers unpack. `shared.safetensors` holds the rest of the model.

    pip install --no-deps --target /tmp/makers auto-gptq==0.7.1 autoawq==0.2.9 gptqmodel==7.7.0 \\
        compressed-tensors==0.21.0 loguru logbar device-smi tokenicer threadpoolctl pypcre defuser torchao \\
        nvidia-modelopt==0.49.0 omegaconf antlr4-python3-runtime==4.9.3 pulp
    pip install --no-deps --target /tmp/older compressed-tensors==0.12.2 frozendict
    PYTHONPATH=/tmp/makers python generate.py
    PYTHONPATH=/tmp/older:/tmp/makers python generate.py ct-int4-act-order   # later releases do not write it
"""

import copy
import importlib.util
import json
import sys
import tempfile
import types
from functools import partial
from pathlib import Path

import torch
import transformers
from safetensors.torch import save_file

HERE = Path(__file__).parent
PROMPT = torch.randint(64, (1, 40), generator=torch.Generator().manual_seed(1))
CONFIG = {
    "model_type": "llama",
    "vocab_size": 64,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "tie_word_embeddings": True,
}


def skip_package_code(*names):
    """These packages import far more than packing needs, some of which no longer exists."""
    for name in names:
        top, *rest = name.split(".")
        root = sys.modules[top].__path__[0] if rest else importlib.util.find_spec(top).submodule_search_locations[0]
        sys.modules[name] = types.ModuleType(name)
        sys.modules[name].__path__ = [str(Path(root, *rest))]
        sys.modules[name].DEBUG_ON = False


def build_model():
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(**CONFIG))
    for parameter in model.parameters():
        if parameter.ndim == 2:
            # Rows and columns of different sizes, so that a scale from the wrong group shows.
            sizes = (0.5 + torch.rand(len(parameter), 1)) * (0.5 + torch.rand(parameter.shape[1]))
            parameter.copy_((torch.randn(parameter.shape) * sizes * 0.15).half())
    return model


def linears(model):
    return {name: module for name, module in model.named_modules() if name.endswith("_proj")}


def group_index(name, inputs, size, act_order):
    """Layers that read the same input get the same order, as they do from a real calibration."""
    groups = torch.arange(inputs, dtype=torch.int32) // (size if size > 0 else inputs)
    seed = {"q": 0, "k": 0, "v": 0, "o": 1, "gate": 2, "up": 2, "down": 3}[name.split(".")[-1].removesuffix("_proj")]
    return groups[torch.randperm(inputs, generator=torch.Generator().manual_seed(seed))] if act_order else groups


def round_to_grid(linear, groups, bits, sym):
    """Round a layer's weights in place, and return the scales and zero points `[outputs, groups]`."""
    from auto_gptq.quantization.quantizer import Quantizer, quantize

    scales, zeros = [], []
    for group in groups.unique():
        quantizer = Quantizer()
        quantizer.configure(bits, perchannel=True, sym=sym)
        quantizer.find_params(linear.weight[:, groups == group], weight=True)
        scales.append(quantizer.scale.half().float())
        zeros.append(quantizer.zero)
        linear.weight[:, groups == group] = quantize(
            linear.weight[:, groups == group], scales[-1], zeros[-1], quantizer.maxq
        )
    return torch.cat(scales, dim=1), torch.cat(zeros, dim=1)


def take(name, module, *buffers):
    tensors = {f"{name}.{buffer}": getattr(module, buffer).clone() for buffer in buffers}
    return tensors | {f"{name}.scales": module.scales.half()}


def auto_gptq(model, bits, size, sym, act_order=False):
    from auto_gptq.nn_modules.qlinear.qlinear_cuda import QuantLinear

    tensors = {}
    for name, linear in linears(model).items():
        groups = group_index(name, linear.in_features, size, act_order)
        packed = QuantLinear(bits, size, linear.in_features, linear.out_features, bias=False)
        packed.pack(linear, *round_to_grid(linear, groups, bits, sym), groups)
        linear.weight.copy_(packed(torch.eye(linear.in_features)).T)
        tensors |= take(name, packed, "qweight", "qzeros", "g_idx")
    return tensors, {"quant_method": "gptq", "bits": bits, "group_size": size, "sym": sym, "desc_act": act_order}


def gptq_model(model, bits, size, layout):
    from gptqmodel.nn_modules.qlinear.torch import TorchLinear
    from gptqmodel.utils.model import convert_gptq_v2_to_v1_format_module

    tensors = {}
    for name, linear in linears(model).items():
        groups = group_index(name, linear.in_features, size, act_order=True)
        linear.weight[3].abs_()  # a zero point of 0, which the older layout cannot hold in its own field
        packed = TorchLinear(bits, size, False, True, linear.in_features, linear.out_features)
        packed.pack_original(linear, *round_to_grid(linear, groups, bits, sym=False), groups)
        packed.post_init()
        packed.scales = packed.scales.float()
        linear.weight.copy_(packed.dequantize_weight().T)
        if layout == "gptq":
            convert_gptq_v2_to_v1_format_module(packed, packed)
        tensors |= take(name, packed, "qweight", "qzeros", "g_idx")
    return tensors, {"quant_method": "gptq", "bits": bits, "group_size": size, "checkpoint_format": layout}


def awq(model, size):
    from awq.modules.linear.gemm import WQLinear_GEMM
    from awq.utils.packing_utils import dequantize_gemm

    tensors = {}
    for name, linear in linears(model).items():
        scales, zeros = round_to_grid(linear, group_index(name, linear.in_features, size, False), 4, sym=False)
        packed = WQLinear_GEMM.from_linear(linear, 4, size, scales=scales.T.contiguous(), zeros=zeros.T.contiguous())
        linear.weight.copy_(dequantize_gemm(packed.qweight, packed.qzeros, packed.scales.float(), 4, size).T)
        tensors |= take(name, packed, "qweight", "qzeros")
    return tensors, {"quant_method": "awq", "bits": 4, "group_size": size, "version": "gemm", "zero_point": True}


def calibrate(weight, arguments, whole=None):
    from compressed_tensors.quantization.utils import calculate_qparams

    height, width = arguments.block_structure or (1, arguments.group_size or weight.shape[1])
    if arguments.strategy == "tensor":
        height, width = weight.shape
    cells = torch.stack(
        [torch.stack([torch.stack(cell.aminmax()) for cell in band.split(width, 1)]) for band in weight.split(height)]
    )
    return calculate_qparams(cells[..., 0], cells[..., 1], arguments, whole)


def compressed_tensors(model, *schemes, ignore=()):
    from compressed_tensors.compressors import ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
    from compressed_tensors.quantization.utils import generate_gparam

    groups = {f"group_{index}": {"targets": ["Linear"]} | scheme for index, scheme in enumerate(schemes)}
    packed = copy.deepcopy(model)
    apply_quantization_config(packed, QuantizationConfig(config_groups=groups, ignore=["lm_head", *ignore]))
    for linear in linears(packed).values():
        if hasattr(linear, "weight_scale"):
            whole = getattr(linear, "weight_global_scale", None)
            if whole is not None:
                whole.copy_(generate_gparam(*linear.weight.aminmax()))
            scales, zeros = calibrate(linear.weight, linear.quantization_scheme.weights, whole)
            linear.weight_scale.copy_(scales.reshape(linear.weight_scale.shape))
            linear.weight_zero_point.copy_(zeros.reshape(linear.weight_zero_point.shape))
    compressor = ModelCompressor.from_pretrained_model(packed)
    compressor.compress_model(packed)
    tensors = {name: tensor.clone() for name, tensor in packed.state_dict().items() if "_proj." in name}
    with tempfile.TemporaryDirectory() as directory:
        packed.config.save_pretrained(directory)
        compressor.update_config(directory)
        config = json.loads(Path(directory, "config.json").read_text())["quantization_config"]
    compressor.decompress_model(packed)
    for name, linear in linears(model).items():
        linear.weight.copy_(packed.get_submodule(name).weight)
    return tensors, config


def compressed_tensors_act_order(model):
    from compressed_tensors.compressors import PackedQuantizationCompressor
    from compressed_tensors.quantization import QuantizationArgs

    arguments = QuantizationArgs(num_bits=4, group_size=32, actorder="group")
    compressor, tensors = PackedQuantizationCompressor(), {}
    for name, linear in linears(model).items():
        groups = group_index(name, linear.in_features, 32, act_order=True)
        scales, zeros = calibrate(linear.weight[:, groups.argsort()], arguments)
        packed = compressor.compress_weight(linear.weight, scales, arguments, zeros, groups)
        packed |= {"weight_scale": scales, "weight_g_idx": groups}
        linear.weight.copy_(compressor.decompress_weight(packed, arguments))
        tensors |= {f"{name}.{key}": tensor for key, tensor in packed.items()}
    scheme = {"targets": ["Linear"], "weights": arguments.model_dump(mode="json")}
    return tensors, {"quant_method": "compressed-tensors", "format": "pack-quantized", "config_groups": {"0": scheme}}


def fine_grained_fp8(model):
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

    config = transformers.FineGrainedFP8Config(weight_block_size=(16, 32))
    quantizer, tensors = types.SimpleNamespace(quantization_config=config), {}
    for name, linear in linears(model).items():
        packed = Fp8Quantize(quantizer).convert({f"{name}.weight": [linear.weight]})
        pair = {key: packed[f"{name}.{key}"] for key in ("weight", "weight_scale_inv")}
        linear.weight.copy_(Fp8Dequantize(quantizer).convert(pair)["weight"])
        tensors |= packed
    return tensors, config.to_dict()


def model_opt_nvfp4(model):
    from modelopt.torch.quantization.qtensor import NVFP4QTensor

    tensors = {}
    for name, linear in linears(model).items():
        packed, scales, whole = NVFP4QTensor.quantize(linear.weight, 16)
        linear.weight.copy_(packed.dequantize(scale=scales, double_scale=whole, block_sizes={-1: 16}))
        stored = {"weight": packed._quantized_data, "weight_scale": scales, "weight_scale_2": whole}
        tensors |= {f"{name}.{key}": tensor for key, tensor in stored.items()}
    return tensors, {"quant_method": "modelopt", "quant_algo": "NVFP4"}


def model_opt_fp8(model):
    from modelopt.torch.quantization.qtensor import FP8QTensor

    tensors = {}
    for name, linear in linears(model).items():
        packed, scale = FP8QTensor.quantize(linear.weight)
        linear.weight.copy_(packed.dequantize(scale=scale))
        tensors |= {f"{name}.weight": packed._quantized_data, f"{name}.weight_scale": scale}
    return tensors, {"quant_method": "modelopt", "quant_algo": "FP8"}


def preset(name):
    def pack(model):
        from compressed_tensors.compressors.nvfp4 import base, helpers
        from compressed_tensors.quantization.quant_scheme import PRESET_SCHEMES

        # It would round what it unpacks to bfloat16.
        base.unpack_fp4_from_uint8 = partial(helpers.unpack_fp4_from_uint8, dtype=torch.float32)
        return compressed_tensors(model, PRESET_SCHEMES[name])

    return pack


def scheme(activations=False, targets=("Linear",), **weights):
    inputs = {"type": weights.get("type", "int"), "strategy": "token", "dynamic": True} if activations else None
    return {"targets": list(targets), "weights": weights, "input_activations": inputs}


def compressed(*schemes, **options):
    return lambda model: compressed_tensors(model, *schemes, **options)


VARIANTS = {
    "gptq-int4": partial(auto_gptq, bits=4, size=32, sym=True),
    "gptq-int4-short-last-group": partial(auto_gptq, bits=4, size=64, sym=False, act_order=True),
    "gptq-int8-one-group": partial(auto_gptq, bits=8, size=-1, sym=True),
    "gptq-v1-int4-act-order": partial(gptq_model, bits=4, size=32, layout="gptq"),
    "gptq-v2-int8-act-order": partial(gptq_model, bits=8, size=32, layout="gptq_v2"),
    "awq": partial(awq, size=32),
    "ct-int4-asymmetric": compressed(scheme(num_bits=4, group_size=32, symmetric=False)),
    "ct-int8-packed-asymmetric": compressed(scheme(num_bits=8, strategy="channel", symmetric=False)),
    "ct-int8-with-activations": compressed(scheme(True, num_bits=8, strategy="channel")),
    "ct-fp8-tensor": compressed(scheme(True, type="float", strategy="tensor")),
    "ct-fp8-block": compressed(scheme(True, type="float", strategy="block", block_structure=[16, 32])),
    "ct-mixed": compressed(
        scheme(targets=["re:.*mlp.*_proj"], num_bits=4, group_size=16),
        scheme(targets=["re:.*attn.*_proj"], num_bits=8, group_size=32),
        ignore=["re:.*o_proj"],
    ),
    "ct-nvfp4": preset("NVFP4A16"),
    "ct-mxfp4": preset("MXFP4A16"),
    "ct-mxfp8": preset("MXFP8A16"),
    "fp8": fine_grained_fp8,
    "modelopt-nvfp4": model_opt_nvfp4,
    "modelopt-fp8": model_opt_fp8,
}
OLDER = {"ct-int4-act-order": compressed_tensors_act_order}


@torch.no_grad()
def main():
    skip_package_code(
        "auto_gptq", "auto_gptq.quantization", "awq", "awq.modules.linear", "gptqmodel", "gptqmodel.models"
    )
    shared = {name: tensor.half() for name, tensor in build_model().named_parameters() if "_proj." not in name}
    save_file(shared | {"prompt": PROMPT[0]}, HERE / "shared.safetensors", {"config": json.dumps(CONFIG)})
    for name in sys.argv[1:] or VARIANTS:
        model = build_model()
        tensors, config = (VARIANTS | OLDER)[name](model)
        tensors["expected"] = model(PROMPT).logits[0, :-1].log_softmax(dim=1).gather(1, PROMPT[0, 1:, None])[:, 0]
        tensors = {key: tensor.contiguous() for key, tensor in tensors.items()}
        save_file(tensors, HERE / f"{name}.safetensors", {"config": json.dumps({"quantization_config": config})})


if __name__ == "__main__":
    main()
