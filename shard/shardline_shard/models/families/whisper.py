"""Whisper: an encoder-decoder model whose source is a window of a log-mel spectrogram."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from shardline_common.modalities import AUDIO
from shardline_common.process.errors import LaunchError
from shardline_common.speech import FRAMES_PER_POSITION, read_speech_config
from shardline_shard.layers.attention import CrossAttention
from shardline_shard.layers.cache import KeysAndValues, LayerCaches
from shardline_shard.layers.linear import Part
from shardline_shard.models.decoder import Block, Decoder, InputEmbedding
from shardline_shard.models.interface import Encoding, Source
from shardline_shard.models.loader import Loader, activation
from shardline_shard.models.source import SourceEncoder
from shardline_shard.ops.interface import Activation, Norm, Ops, Packed, Scores, Weight

KERNEL_SIZE = 3
NORM_EPS = 1e-5


@dataclass(frozen=True, slots=True)
class AudioEmbedding:
    """Two convolutions over time and the position embeddings. It is replicated on every rank."""

    mel_bins: int
    conv1: Packed
    conv2: Packed
    positions: Tensor

    def __call__(self, ops: Ops, source: Source) -> Tensor:
        """Return the encoder's input, `[positions, width]`."""
        if len(source.media) != 1 or source.length != len(self.positions):
            raise ValueError(f"the source must be one window of audio, of {len(self.positions)} positions")
        given = np.frombuffer(source.media[0].data, "<f4").reshape(-1, self.mel_bins)
        frames = np.zeros((FRAMES_PER_POSITION * len(self.positions), self.mel_bins), np.float32)
        frames[: len(given)] = given
        x = torch.from_numpy(frames).to(ops.device, ops.activation_dtype)
        x = convolve(ops, x, self.conv1, stride=1)
        x = convolve(ops, x, self.conv2, stride=FRAMES_PER_POSITION)
        return ops.add(x, self.positions.to(x.dtype))


def convolve(ops: Ops, x: Tensor, weight: Packed, stride: int) -> Tensor:
    """A padded convolution and its GELU, as one product whose rows are runs of KERNEL_SIZE frames."""
    channels = x.shape[1]
    padded = functional.pad(x, (0, 0, 1, 1)).flatten()
    runs = padded.unfold(0, KERNEL_SIZE * channels, stride * channels)
    return ops.linear(runs.contiguous(), weight, Activation("gelu"))


class Whisper(Decoder):
    def __init__(self, loader: Loader) -> None:
        loader.refuse_rope_scaling()
        read_speech_config(loader.settings.model_path, loader.settings.ignore_generation_config)  # It may refuse.
        config = loader.checkpoint.config
        if config["encoder_attention_heads"] != config["decoder_attention_heads"]:
            raise LaunchError("Whisper's `encoder_attention_heads` and `decoder_attention_heads` must be equal.")
        width, length = config["d_model"], config["max_target_positions"]

        self.embed_audio = load_audio_embedding(loader)
        encoder_norm = load_norm(loader, "model.encoder.layer_norm")
        self.encoder = SourceEncoder(loader.ops, load_blocks(loader, "encoder"), encoder_norm)

        tied = config.get("tie_word_embeddings", True)
        tokens, head = loader.vocabularies(
            "model.decoder.embed_tokens", "proj_out", config["vocab_size"], width, tied=tied
        )
        positions = Part("model.decoder.embed_positions", (length, width), [range(length)], range(width), exact=True)
        embed = InputEmbedding(tokens, positions=loader.pack([positions]))
        final_norm = load_norm(loader, "model.decoder.layer_norm")
        super().__init__(loader, embed, load_blocks(loader, "decoder"), final_norm, head, length)
        self.spec = replace(
            self.spec,
            decoder_start_token_id=config["decoder_start_token_id"],
            source_length=config["max_source_positions"],
            modalities=(AUDIO,),
        )

    def encode(self, source: Source, cache: LayerCaches) -> Encoding:
        yield from self.encoder.encode(source, self.embed_audio(self.ops, source), self.blocks, cache)
        return None


def load_norm(loader: Loader, module: str) -> Norm:
    return loader.norm(module, NORM_EPS, centered=True)


def load_audio_embedding(loader: Loader) -> AudioEmbedding:
    checkpoint, config = loader.checkpoint, loader.checkpoint.config
    width, mel_bins = config["d_model"], config["num_mel_bins"]

    def read(name: str, *shape: int) -> Tensor:
        tensor = checkpoint.read(f"model.encoder.{name}")
        if tensor.shape != shape:
            raise LaunchError(
                f"`model.encoder.{name}` has shape {list(tensor.shape)}, but the model's config implies {list(shape)}."
            )
        return tensor

    def convolution(module: str, channels: int) -> Packed:
        by_frame = read(f"{module}.weight", width, channels, KERNEL_SIZE).transpose(1, 2).flatten(1)
        return loader.ops.pack(Weight(by_frame, read(f"{module}.bias", width)))

    positions = loader.place(read("embed_positions.weight", config["max_source_positions"], width))
    return AudioEmbedding(mel_bins, convolution("conv1", mel_bins), convolution("conv2", width), positions)


def load_blocks(loader: Loader, stack: str) -> list[Block]:
    config, is_decoder = loader.checkpoint.config, stack == "decoder"
    width, head_count = config["d_model"], config[f"{stack}_attention_heads"]
    heads = loader.split_heads(head_count, head_count, width // head_count)
    scale = heads.total.width**-0.5
    function = activation(config.get("activation_function", "gelu"))

    def projections(module: str) -> tuple[list[Part], Part]:
        qkv = heads.separate(f"{module}.q_proj", f"{module}.k_proj", f"{module}.v_proj", width)
        return qkv, heads.output(f"{module}.out_proj", width)

    def cross_attention(layer: str) -> CrossAttention:
        (query, *key_and_value), out = projections(f"{layer}.encoder_attn")
        attention = loader.attention(heads, key_and_value, out, Scores(scale, causal=False))
        attention = replace(attention, cache_spec=KeysAndValues(heads.local, of_source=True))
        return CrossAttention(load_norm(loader, f"{layer}.encoder_attn_layer_norm"), loader.linear([query]), attention)

    def block(layer: str) -> Block:
        qkv, out = projections(f"{layer}.self_attn")
        return Block(
            mixer_norm=load_norm(loader, f"{layer}.self_attn_layer_norm"),
            mixer=loader.attention(heads, qkv, out, Scores(scale, causal=is_decoder)),
            cross_attention=cross_attention(layer) if is_decoder else None,
            mlp_norm=load_norm(loader, f"{layer}.final_layer_norm"),
            mlp=loader.mlp([f"{layer}.fc1"], f"{layer}.fc2", width, config[f"{stack}_ffn_dim"], function),
        )

    return [block(f"model.{stack}.layers.{index}") for index in range(config[f"{stack}_layers"])]
