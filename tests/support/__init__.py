"""What the tests share: environments, small agents, float64 references and launchers."""
