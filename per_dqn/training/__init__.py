"""The loop, and what it calls: collection, schedules, evaluation and monitoring."""
