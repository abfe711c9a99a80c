"""The kinds of media that a model can take beside text, as the router and the shards name them."""

IMAGE = "image"
AUDIO = "audio"
