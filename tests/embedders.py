"""Tiny random embedding models and rerankers, in sentence-transformers' layout."""

import json

import transformers
from tokenizers import Tokenizer, processors

from tests.checkpoints import BOS, EOS, EVEN, PAD, VOCAB_SIZE, randomize, write_tokenizer


def tiny_embedder(family, directory, *, reranks=False, **config):
    """Write a model without an output head, and return it as transformers runs it. `reranks` adds a classifier."""
    settings = EVEN | {"vocab_size": VOCAB_SIZE, "pad_token_id": PAD, "num_labels": 1, "max_position_embeddings": 130}
    if family == "distilbert":
        settings["hidden_dim"] = 96
    if family == "mpnet":
        settings["pad_token_id"] = 1
    settings |= config
    auto = transformers.AutoModelForSequenceClassification if reranks else transformers.AutoModel
    model = auto.from_config(transformers.AutoConfig.for_model(family, **settings)).eval()
    randomize(model, seed=0)
    transformers.logging.disable_progress_bar()
    model.save_pretrained(directory)
    write_tokenizer(directory)
    tokenizer = Tokenizer.from_file(str(directory / "tokenizer.json"))
    tokenizer.post_processor = processors.TemplateProcessing(
        single="<s> $A </s>", pair="<s> $A </s> $B:1 </s>:1", special_tokens=[("<s>", BOS), ("</s>", EOS)]
    )
    tokenizer.save(str(directory / "tokenizer.json"))
    return model


def describe_pooling(directory, mode, *later, **settings):
    """`later` are the classes of the modules after the pooling."""
    modules = [{"path": "", "type": "sentence_transformers.models.Transformer"}]
    for index, kind in enumerate(["Pooling", *later], 1):
        modules.append({"path": f"{index}_{kind}", "type": f"sentence_transformers.models.{kind}"})
        (directory / modules[-1]["path"]).mkdir(exist_ok=True)
    (directory / "modules.json").write_text(json.dumps(modules))
    (directory / "1_Pooling" / "config.json").write_text(json.dumps({"pooling_mode": mode} | settings))
