"""Trains SmolLM2-135M with TRL's GRPOTrainer, on rollouts from a shardline server. See docs/training.md.

The model gets two words, as in "lamp or tiger? The animal is a", and is rewarded if its next word is the animal.
"""

import argparse
import itertools
import json
import random
import re
import tempfile
import urllib.request

import torch
from datasets import Dataset
from peft import LoraConfig
from trl import GRPOConfig, GRPOTrainer

ANIMALS = ["bear", "cat", "cow", "dog", "fox", "frog", "goat", "horse", "lion", "rabbit", "tiger", "wolf"]
THINGS = ["book", "box", "car", "chair", "clock", "cup", "door", "hat", "lamp", "shoe", "spoon", "table"]
SAMPLES = 8
"""For each prompt."""


def questions():
    pairs = list(itertools.product(ANIMALS, THINGS))
    rows = [{"prompt": f"{animal} or {thing}? The animal is a", "animal": animal} for animal, thing in pairs]
    rows += [{"prompt": f"{thing} or {animal}? The animal is a", "animal": animal} for animal, thing in pairs]
    return Dataset.from_list(rows)


def names_the_animal(completions, animal, **_):
    first_words = [re.findall(r"\w+", completion)[:1] for completion in completions]
    return [float(words == [expected]) for words, expected in zip(first_words, animal, strict=True)]


class Rollouts:
    """TRL's `rollout_func`: sends the trainer's weights to the server, and has the server sample from them."""

    def __init__(self, url, directory, lora):
        self.url, self.directory, self.lora = url, directory, lora
        self.seeds = random.Random(0)

    def __call__(self, prompts, trainer):
        version = str(trainer.state.global_step)
        self.publish(trainer.model, version)
        distinct = prompts[::SAMPLES]  # TRL repeats each prompt.
        request = {
            "model": "policy" if self.lora else None,
            "prompt": trainer.processing_class(distinct)["input_ids"],
            "n": SAMPLES,
            "max_tokens": trainer.args.max_completion_length,
            "temperature": trainer.args.temperature,
            "seed": self.seeds.getrandbits(32),
            "logprobs": 0,
            "return_token_ids": True,
        }
        choices = self.post("/v1/completions", request)["choices"]
        assert all(span["version"] == version for choice in choices for span in choice["weight_versions"])
        return {
            "prompt_ids": [choice["prompt_token_ids"] for choice in choices],
            "completion_ids": [choice["token_ids"] for choice in choices],
            "logprobs": [choice["logprobs"]["token_logprobs"] for choice in choices],
        }

    def publish(self, model, version):
        model.save_pretrained(self.directory)
        if self.lora:
            adapter = {"lora_name": "policy", "lora_path": self.directory, "load_inplace": True}
            self.post("/v1/load_lora_adapter", adapter | {"weight_version": version})
        else:
            self.post("/update_weights_from_disk", {"model_path": self.directory, "weight_version": version})

    def post(self, path, body):
        with urllib.request.urlopen(self.url + path, json.dumps(body).encode()) as reply:
            return json.load(reply)


class GapTrainer(GRPOTrainer):
    """Also logs the largest gap between the trainer's logprobs and the server's, which TRL does only for vLLM."""

    def _get_per_token_logps_and_entropies(self, *args, **kwargs):
        outputs = super()._get_per_token_logps_and_entropies(*args, **kwargs)
        self.own_logprobs = outputs[0].detach()
        return outputs

    def compute_loss(self, model, inputs, **kwargs):
        loss = super().compute_loss(model, inputs, **kwargs)
        gaps = (self.own_logprobs - inputs["sampling_per_token_logps"]).abs() * inputs["completion_mask"]
        self._metrics["train"]["logprob_gap"].append(gaps.max().item())
        return loss


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--url", default="http://127.0.0.1:3000")
    parser.add_argument("--model-id", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="The one that is served.")
    parser.add_argument("--lora", action="store_true", help="Train an adapter, and not the full weights.")
    parser.add_argument("--bf16", action="store_true", help="Have the trainer compute in bfloat16, not float32.")
    parser.add_argument("--steps", type=int, default=24)
    parser.add_argument("--prompts", type=int, default=4, help="In each step.")
    arguments = parser.parse_args(argv)

    with tempfile.TemporaryDirectory() as directory:
        config = GRPOConfig(
            output_dir=directory,
            max_steps=arguments.steps,
            per_device_train_batch_size=arguments.prompts * SAMPLES,
            num_generations=SAMPLES,
            max_completion_length=2,
            learning_rate=5e-4 if arguments.lora else 2e-5,
            model_init_kwargs={"dtype": torch.float32},
            bf16=arguments.bf16,
            use_cpu=True,
            gradient_checkpointing=False,
            logging_steps=1,
            save_strategy="no",
            disable_tqdm=True,
        )
        trainer = GapTrainer(
            model=arguments.model_id,
            args=config,
            train_dataset=questions(),
            reward_funcs=names_the_animal,
            rollout_func=Rollouts(arguments.url, f"{directory}/policy", arguments.lora),
            peft_config=LoraConfig(r=8, lora_alpha=16, target_modules="all-linear") if arguments.lora else None,
        )
        trainer.train()

    print("step reward logprob_gap")
    for entry in trainer.state.log_history[:-1]:  # The last entry sums up the run.
        print(f"{entry['step']} {entry['reward']:.3f} {entry['logprob_gap']:.1e}")


if __name__ == "__main__":
    main()
