"""Speech to text, against faster-whisper."""
