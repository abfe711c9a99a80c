"""The native routes on a real model: faults that language-model servers are known to have."""

import json
import math
import re
from concurrent.futures import ThreadPoolExecutor
from urllib.error import HTTPError

import jsonschema
import pytest


def forced_to(text):
    return {"type": "regex", "value": re.sub(r"[.^$*+?()\[\]{}|\\]", r"\\\g<0>", text)}


def read_events(response):
    return [json.loads(line.removeprefix(b"data:")) for line in response if line.startswith(b"data:")]


def stream(server, inputs, **parameters):
    with server.open("/generate_stream", {"inputs": inputs, "parameters": {"details": True, **parameters}}) as response:
        return read_events(response)


def refusal(server, path, body):
    with pytest.raises(HTTPError) as raised:
        server.post(path, body)
    return raised.value.code, json.load(raised.value)


def ids(reply):
    return [token["id"] for token in reply["details"]["tokens"]]


def test_characters_split_across_tokens_arrive_whole(smollm):
    text = " żółw 海龟 🐢"

    events = stream(smollm, "Sign:", grammar=forced_to(text), max_new_tokens=40)

    pieces = [event["token"]["text"] for event in events if not event["token"]["special"]]
    assert "".join(pieces) == events[-1]["generated_text"] == text
    assert "" in pieces, "no character was split, so nothing was tested"
    assert len(events) == events[-1]["details"]["generated_tokens"]


def test_input_and_answer_join_to_the_decoding_of_all_their_tokens(smollm):
    inputs = "The ferry leaves at"

    whole = smollm.generate(inputs, max_new_tokens=8, decoder_input_details=True)

    all_ids = [token["id"] for token in whole["details"]["prefill"]] + ids(whole)
    assert inputs + whole["generated_text"] == smollm.post("/detokenize", {"tokens": all_ids})["prompt"]
    assert whole["generated_text"].startswith(" ")
    assert stream(smollm, inputs, max_new_tokens=8)[-1]["generated_text"] == whole["generated_text"]


@pytest.mark.parametrize("stop", ["ghtho", "se kee"])
def test_a_stop_string_inside_or_across_tokens_ends_with_the_token_that_completes_it(smollm, stop):
    grammar = forced_to(" the lighthouse keeper sleeps")

    reply = smollm.generate("Note:", grammar=grammar, stop=[stop])

    texts = [token["text"] for token in reply["details"]["tokens"]]
    assert reply["details"]["finish_reason"] == "stop_sequence"
    assert reply["generated_text"] == "".join(texts)
    assert stop in "".join(texts)
    assert stop not in "".join(texts[:-1])


def test_a_stop_string_in_the_input_stops_nothing(smollm):
    reply = smollm.generate("Note:", grammar=forced_to(" the keeper"), stop=["Note", ": the"])

    assert (reply["generated_text"], reply["details"]["finish_reason"]) == (" the keeper", "eos_token")


@pytest.mark.parametrize(
    ("path", "body", "status"),
    [
        ("/generate", {"inputs": ""}, 422),
        ("/generate_stream", {"inputs": ""}, 422),
        ("/generate/", {"text": ["Hi", ""]}, 422),
        ("/lightllm/generate", {"inputs": ""}, 417),
    ],
)
def test_an_empty_input_is_refused_and_the_next_request_served(smollm, path, body, status):
    code, error = refusal(smollm, path, body)

    assert code == status
    assert "cannot be empty" in error["message"]
    assert smollm.generate("Hi", max_new_tokens=1)["details"]["generated_tokens"] == 1


def test_a_seed_gives_the_same_tokens_in_any_company(smollm):
    def seeded():
        return smollm.generate("A recipe for fog:", do_sample=True, seed=7, max_new_tokens=40)

    def other(index):
        return smollm.generate("Rain. " * (1 + index % 5), do_sample=True, max_new_tokens=2 + index % 9)

    alone = seeded()
    with ThreadPoolExecutor(14) as pool:
        pairs = [(pool.submit(seeded), pool.submit(other, index)) for index in range(20)]

    assert all(future.result()["generated_text"] is not None for _, future in pairs)
    for future, _ in pairs:
        tokens = future.result()["details"]["tokens"]
        assert [token["id"] for token in tokens] == ids(alone)
        assert [token["logprob"] for token in tokens] == [token["logprob"] for token in alone["details"]["tokens"]]


def test_without_a_seed_answers_vary_and_the_reported_seed_repeats_one(smollm):
    parameters = {"do_sample": True, "temperature": 1.5, "max_new_tokens": 10}

    first, second, third = (smollm.generate("A recipe for fog:", **parameters) for _ in range(3))

    assert not ids(first) == ids(second) == ids(third)
    assert ids(smollm.generate("A recipe for fog:", **parameters, seed=first["details"]["seed"])) == ids(first)


@pytest.mark.parametrize("temperature", [1e-5, 1e-20, 1e-38, 1e-300])
def test_a_tiny_temperature_gives_the_greedy_text(smollm, temperature):
    greedy = smollm.generate("Two plus two is", max_new_tokens=6)

    reply = smollm.generate("Two plus two is", temperature=temperature, max_new_tokens=6, top_n_tokens=3)

    details = reply["details"]
    assert ids(reply) == ids(greedy)
    assert all(
        math.isfinite(token["logprob"]) for tokens in [details["tokens"], *details["top_tokens"]] for token in tokens
    )


def test_a_json_grammar_cannot_spend_its_budget_on_whitespace(smollm):
    schema = {
        "type": "object",
        "properties": {"done": {"type": "boolean"}},
        "required": ["done"],
        "additionalProperties": False,
    }

    def answer(seed):
        grammar = {"type": "json", "value": schema}
        return smollm.generate("List:" + "\n" * 30, grammar=grammar, max_new_tokens=64, do_sample=seed > 0, seed=seed)

    with ThreadPoolExecutor(21) as pool:
        for reply in pool.map(answer, range(21)):
            jsonschema.validate(json.loads(reply["generated_text"]), schema)
            assert reply["details"]["finish_reason"] == "eos_token"


def test_a_bad_grammar_is_refused_and_leaves_a_stream_alone(smollm):
    body = {"inputs": "Once upon a time", "parameters": {"max_new_tokens": 60, "ignore_eos": True}}
    grammars = {
        "unclosed group": {"type": "regex", "value": "(ab"},
        "colour": {"type": "json", "value": {"type": "colour"}},
        "nowhere": {"type": "json", "value": {"$ref": "#/nowhere"}},
    }

    with smollm.open("/generate_stream", body) as response:
        for problem, grammar in grammars.items():
            status, error = refusal(smollm, "/generate", {"inputs": "Hi", "parameters": {"grammar": grammar}})
            assert (status, error["error_type"]) == (422, "validation")
            assert problem in error["error"]
        events = read_events(response)

    assert events[-1]["generated_text"] == smollm.post("/generate", body)["generated_text"]


@pytest.mark.parametrize(
    ("parameters", "pattern"),
    [
        ({"grammar": {"type": "choice", "value": [" red", " teal"]}}, " red| teal"),
        ({"grammar": {"type": "lark", "value": 'start: "(" /[0-9]/ ")"'}}, r"\(\d\)"),
        ({"guided_grammar": 'root ::= "<" [a-c] ">"'}, "<[a-c]>"),
        ({"regular_constraint": "[0-9]{3}", "min_new_tokens": 8}, r"\d{3}"),
        ({"grammar": {"type": "json_object"}, "max_new_tokens": 1}, r"\{.*"),
    ],
)
def test_each_kind_of_constraint_holds_while_sampling_with_alternatives(smollm, parameters, pattern):
    reply = smollm.generate(
        "Colour:", **{"max_new_tokens": 12, "seed": 1, "top_k": 40, "top_n_tokens": 20} | parameters
    )

    assert re.fullmatch(pattern, reply["generated_text"], re.DOTALL)
    assert all(math.isfinite(token["logprob"]) for top in reply["details"]["top_tokens"] for token in top)


def test_token_ids_can_be_allowed_and_biased(smollm):
    [cat, dog] = smollm.post("/tokenize", {"prompt": " cat dog"})["tokens"]

    assert set(ids(smollm.generate("Hi", allowed_token_ids=[cat, dog], max_new_tokens=4))) <= {cat, dog}
    assert ids(smollm.generate("Hi", logit_bias={dog: 100}, max_new_tokens=3)) == [dog] * 3


def test_blooms_forward_agrees_with_the_prompt_logprobs(smollm):
    prefill = smollm.generate("The sky is blue today", max_new_tokens=1, decoder_input_details=True)["details"][
        "prefill"
    ]

    reply = smollm.post("/forward/", {"conditioning_text": ["The sky is"], "response": [" blue today"]})

    assert [token["text"] for token in prefill[-2:]] == [" blue", " today"]
    assert reply["nll"] == pytest.approx(-sum(token["logprob"] for token in prefill[-2:]) / 2)
