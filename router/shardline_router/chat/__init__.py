"""From a conversation to a prompt and a grammar, and from generated text back to a message. No HTTP and no I/O."""
