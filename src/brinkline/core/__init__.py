"""What every other part shares: the threat model, the goal, the model and the judge."""
