"""Race shardline against llama.cpp and OpenVINO, or against itself with other flags: `make bench`."""
