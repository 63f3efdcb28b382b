"""Holds what every worker shares: its NATS side, its queue and its job scheduler."""
