"""Networks: one interface, over the compiled MLP or any torch module."""
