"""Whether a request is a beam search, and with which settings."""

from dataclasses import replace

from shardline_common.generation_config import LARGEST_LENGTH_PENALTY, GenerationConfig
from shardline_common.settings import RouterSettings
from shardline_router.admission.parameters import set_by
from shardline_router.core.errors import InvalidRequest, Phrase
from shardline_router.core.request import Beams, Request


def with_beams(request: Request, config: GenerationConfig, settings: RouterSettings) -> Request:
    """Return the request with every field of `beams` set, or with None. Its sampling defaults must be filled."""
    asked = request.beams
    if asked is None:
        return request
    _check(asked, request, settings)
    width = asked.width
    if width is None and config.num_beams > 1 and request.sampling.temperature == 0:
        width = max(config.num_beams, request.candidates)
    if width in (None, 1) or request.max_new_tokens == 0:
        return replace(request, beams=None)
    if request.routes_from is not None:
        problem = "a beam search cannot report routed experts; send `return_routed_experts: false`"
        raise InvalidRequest(problem, "return_routed_experts")
    beams = Beams(
        width=width,
        length_penalty=config.length_penalty if asked.length_penalty is None else asked.length_penalty,
        early_stopping=config.early_stopping if asked.early_stopping is None else asked.early_stopping,
    )
    return replace(request, beams=beams, best_of=None)


def _check(beams: Beams, request: Request, settings: RouterSettings) -> None:
    if abs(beams.length_penalty or 0) > LARGEST_LENGTH_PENALTY:
        rule = "{length_penalty} must be between -{} and {}. Given: {}"
        limit = LARGEST_LENGTH_PENALTY
        raise InvalidRequest(Phrase(rule, limit, limit, beams.length_penalty), "length_penalty")
    if beams.width is None:
        return
    most = settings.most_answers()
    if not 0 < beams.width <= most:
        rule = "{beams} must be > 0 and <= {}. Given: {}" + set_by("--max-best-of")
        raise InvalidRequest(Phrase(rule, most, beams.width), "beams")
    if beams.width > 1 and request.sampling.temperature:
        raise InvalidRequest(Phrase("{beams} above 1 cannot be combined with sampling; turn one of them off"), "beams")
