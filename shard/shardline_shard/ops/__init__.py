"""Back ends: `reference` (plain torch), `cpu` (C++) and `cuda` (Triton), behind the one `interface.Ops`."""
