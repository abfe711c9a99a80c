"""TGI's generation routes, which also take the parameters of LoRAX and LightLLM and add their reply fields."""
