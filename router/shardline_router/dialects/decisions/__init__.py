"""Decisions: a chat model's probabilities for the answers to several questions about one state. No text is written."""

from dataclasses import replace

from shardline_router.dialects import openai
from shardline_router.dialects.decisions.openai_form import DecisionsReply, DecisionsRequest, decisions
from shardline_router.dialects.decisions.system_one import SystemOneReply, SystemOneRequest, system_one
from shardline_router.http.routes import Route

ROUTES = [
    Route(
        "POST",
        "/v1/decisions",
        decisions,
        "Give the probabilities of the answers to questions about an input",
        body=DecisionsRequest,
        reply=DecisionsReply,
        errors=replace(openai.ERRORS, names={**openai.ERRORS.names, "prompt": "input"}),
    ),
    Route(
        "POST",
        "/v1/systemone",
        system_one,
        "The same for named questions about a state",
        body=SystemOneRequest,
        reply=SystemOneReply,
        errors=replace(openai.ERRORS, names={**openai.ERRORS.names, "prompt": "state"}),
    ),
]
