"""Making environments, and translating their observations and actions."""
