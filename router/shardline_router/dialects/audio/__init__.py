"""OpenAI's routes for speech to text."""

from shardline_router.dialects import openai
from shardline_router.dialects.audio.bodies import (
    TextDelta,
    TextDone,
    Transcript,
    TranscriptionRequest,
    VerboseTranscript,
)
from shardline_router.dialects.audio.handlers import transcriptions, translations
from shardline_router.http.routes import Route

ROUTES = [
    Route(
        "POST",
        path,
        handler,
        summary,
        body=TranscriptionRequest,
        is_form=True,
        task="transcribe",
        reply=Transcript | VerboseTranscript,
        event=TextDelta | TextDone,
        media_type="text/plain",
        errors=openai.ERRORS,
    )
    for path, handler, summary in (
        ("/v1/audio/transcriptions", transcriptions, "Transcribe a recording"),
        ("/v1/audio/translations", translations, "Translate a recording into English text"),
    )
]
