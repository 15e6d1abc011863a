"""Several ranks: finding them, agreeing with them, and stopping together."""
