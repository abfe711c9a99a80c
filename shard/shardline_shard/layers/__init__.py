"""The parts that models are assembled from. Devices, ranks and adapters live here."""
