"""Prefixes under `--state-dir` belong to the weights that computed them."""

import pytest

from tests.checkpoints import shared_checkpoint
from tests.speculators import nearby_model
from tests.training.rig import serve


@pytest.mark.long
async def test_an_update_finds_only_the_prefixes_of_its_own_weights(tmp_path):
    first = shared_checkpoint("llama")
    second = nearby_model(first, tmp_path / "second")
    async with serve(first, tmp_path, ranks=2, state_dir=str(tmp_path / "state")) as rig:

        async def ask(**fields):
            reply = await rig.complete(**fields)
            await rig.service.dispatcher.save_prefixes()
            (choice,) = reply["choices"]
            return reply["usage"]["prompt_tokens_details"]["cached_tokens"], (choice["token_ids"], choice["logprobs"])

        _, before = await ask()
        await rig.ok("/update_weights_from_disk", {"model_path": str(second)})
        cached, after = await ask()
        assert cached == 0 and after != before
        assert await ask(cache_salt="cold") == (0, after)

        await rig.post("/sleep")
        await rig.post("/wake_up")
        assert await ask() == (64, after)
        rig.launches[-1].kill()
        assert await ask() == (64, after)

        await rig.ok("/update_weights_from_disk", {"model_path": str(first)})
        assert await ask() == (64, before)
