"""KV offloading: cache blocks in host memory and on disk, from which later requests and processes load them."""
