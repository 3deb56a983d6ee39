"""The loops of agents: collect, learn, report."""
