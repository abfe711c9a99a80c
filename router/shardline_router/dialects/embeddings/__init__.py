"""Embeddings, reranking and classification, for the clients of OpenAI, Cohere, Jina, vLLM and TEI."""

from shardline_router.dialects.embeddings.routes import ROUTES, root_routes

__all__ = ["ROUTES", "root_routes"]
