"""`make gpu-check`: in five minutes, whether the GPU path works on a card, and how fast it is there."""
