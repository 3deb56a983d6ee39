"""Environments of every origin behind one vector interface. Only `checked` imports torch."""
