"""Generated requests against the real launcher on a tiny model."""

import json
import random
import subprocess
from urllib.error import HTTPError

import jsonschema
import pytest

from tests import clients
from tests.checkpoints import tiny_checkpoint
from tests.server import launch

pytestmark = pytest.mark.long

SCHEMATHESIS = {
    "--checks": "not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance",
    "--phases": "examples,fuzzing",
    "--seed": "1",
    "--max-examples": "15",
    "--generation-database": "none",
    "--suppress-health-check": "all",
    "--request-timeout": "60",
}
EDGES = {
    "do_sample": [True],
    "temperature": [0, 1e-300, 1e-38, 1e38, 1e300],
    "top_k": [1, 2, 2**63],
    "top_p": [1e-300, 1 - 1e-12],
    "typical_p": [1e-300, 0.5, 1 - 1e-12],
    "repetition_penalty": [1e-300, 1e-38, 1e38, 1e300],
    "frequency_penalty": [-2, 2],
    "presence_penalty": [-2, 2],
    "logit_bias": [{"1": 100}, {"1": -100, "70": 100}],
    "watermark": [True],
    "seed": [-1, 2**64 - 1],
    "best_of": [2],
    "min_new_tokens": [6],
    "ignore_eos": [True],
    "truncate": [1],
    "stop": [[""], ["a", "\ufffd"]],
    "allowed_token_ids": [[1], [70], [70, 71]],
    "regular_constraint": ["a?", "é+", "(ab){9}"],
    "top_n_tokens": [20],
    "return_k_alternatives": [3],
    "decoder_input_details": [True],
}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with launch(tiny_checkpoint("llama", tmp_path_factory.mktemp("model")), "--max-total-tokens", 128) as server:
        yield server


def test_schemathesis_finds_no_5xx_and_no_reply_off_its_schema(server, tmp_path):
    command = [clients.program("schemathesis"), "run", f"{server.url}/api-doc/openapi.json", "--no-shrink"]
    command += [f"{name}={value}" for name, value in SCHEMATHESIS.items()]
    before = server.metrics()["tgi_request_success"]

    run = subprocess.run(command, cwd=tmp_path, env=clients.environment(), capture_output=True, text=True)

    print(run.stdout, run.stderr)
    assert run.returncode == 0
    assert server.metrics()["tgi_request_success"] > before + 20, "hardly a request was valid"
    assert "Traceback" not in server.logs


def test_extreme_parameters_in_combination_give_answers_with_finite_logprobs(server):
    """Most of what schemathesis makes up is refused, so it seldom gets as far as the sampler."""
    document = server.get("/api-doc/openapi.json")
    schema = jsonschema.Draft202012Validator(document | {"$ref": "#/components/schemas/GenerateResponse"})
    draw, answered = random.Random(1), 0

    for _ in range(300):
        parameters = {name: draw.choice(EDGES[name]) for name in draw.sample(sorted(EDGES), 5)}
        try:
            reply = server.generate("aa bb aa bb", max_new_tokens=6, **parameters)
        except HTTPError as error:
            assert (error.code, "`best_of`" in json.load(error)["error"]) == (422, True), parameters
        else:
            # A number that is not finite is written as null, which the schema does not allow.
            assert schema.is_valid(reply), (parameters, reply)
            answered += 1

    assert answered > 200
