"""Answers a spoken question from a few notes, with five models on one server and OpenAI's package as the only client.

shardline serve --models examples/stack/models.toml
pip install openai
python examples/stack/ask.py examples/stack/question.ogg
"""

import argparse
from pathlib import Path
from typing import Any

from openai import OpenAI

NOTES = [
    "The ferry to the island leaves from the north pier at seven in the morning.",
    "The last ferry back to the mainland leaves the island at six in the evening.",
    "Ferry tickets cost twelve euros, and children travel free.",
    "The lighthouse is open to visitors from May to September.",
    "The bakery in the square is closed on Mondays.",
    "Bicycles can be rented behind the harbour office.",
    "The island has one doctor, whose practice is next to the school.",
]
SPELLINGS = "Questions about the ferry, the lighthouse and the harbour."
"""Whisper spells words as its prompt does. Without one, it hears "fairy"."""
CANDIDATES = 3


def retrieve(client: OpenAI, question: str) -> list[str]:
    """Return the notes that are closest to the question. The vectors have length 1, so a product is a cosine."""
    reply = client.embeddings.create(model="embeddings", input=[question, *NOTES])
    query, *vectors = (entry.embedding for entry in reply.data)
    cosines = [sum(a * b for a, b in zip(query, vector, strict=True)) for vector in vectors]
    return [note for _, note in sorted(zip(cosines, NOTES, strict=True), reverse=True)[:CANDIDATES]]


def rerank(client: OpenAI, question: str, candidates: list[str]) -> str:
    """OpenAI has no route for this, or for the next, but its package can post to any."""
    body = {"model": "reranker", "query": question, "documents": candidates, "top_n": 1}
    reply = client.post("/rerank", body=body, cast_to=dict[str, Any])
    return candidates[reply["results"][0]["index"]]


def classify(client: OpenAI, text: str) -> str:
    reply = client.post("/classify", body={"model": "sentiment", "input": text}, cast_to=dict[str, Any])
    return str(reply["data"][0]["label"])


def answer(client: OpenAI, question: str, note: str) -> str | None:
    content = f"{note}\n\nAnswer from the text above, in one sentence. {question}"
    reply = client.chat.completions.create(
        model="chat", messages=[{"role": "user", "content": content}], temperature=0, max_completion_tokens=40
    )
    return reply.choices[0].message.content


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("recording", type=Path)
    parser.add_argument("--url", default="http://localhost:3000")
    options = parser.parse_args()
    client = OpenAI(base_url=f"{options.url}/v1", api_key="-")

    question = client.audio.transcriptions.create(model="speech", file=options.recording, prompt=SPELLINGS).text
    print(f"Heard: {question}")
    print(f"Mood: {classify(client, question)}")
    note = rerank(client, question, retrieve(client, question))
    print(f"Note: {note}")
    print(f"Answer: {answer(client, question, note)}")


if __name__ == "__main__":
    main()
