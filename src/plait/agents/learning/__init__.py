"""Learning facts from what a user says: a model proposes them, and code decides which are stored."""
