"""The kinds of media that a prompt can hold beside text, as the router and the shards name them."""

IMAGE = "image"
AUDIO = "audio"
